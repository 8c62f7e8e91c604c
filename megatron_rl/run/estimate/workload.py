"""From a run's settings and lengths to the most work that its ranks can get."""

import math
from collections.abc import Iterator
from dataclasses import replace

from megatron_rl.algorithms.mix import demonstration_count
from megatron_rl.backends.megatron.memory.workload import Sequences, Workload
from megatron_rl.config import Config
from megatron_rl.models.limits import LengthLimit
from megatron_rl.run.estimate.lengths import Lengths, Longest

_ASSUMED_CONTEXT = 32768  # For episodes, where neither the model nor a flag sets a limit.


def workload_of(config: Config, lengths: Lengths, limit: LengthLimit) -> Workload:
    batch, response = config.batch, lengths.response(config, config.train_sampling)

    def sequences(groups: int, size: int, prompts: Longest, response: int) -> Sequences:
        if config.episodes.is_on:  # An episode may fill its context, and share next to nothing.
            return Sequences(groups * size, size, 2, max(episode_tokens(config, limit) - 2, 1))
        return Sequences(groups * size, size, prompts.tokens, response)

    updates, rollouts = [], []
    if prompts := lengths.prompts:
        step = sequences(batch.grpo_prompts_per_step, batch.grpo_group_size, prompts, response)
        updates.append(replace(step, count=-(-step.count // _updates_a_pass(config))))
        groups = batch.over_sampling_batch_size or batch.grpo_prompts_per_step
        rollouts.append(replace(step, count=groups * step.group_size))
    if shown := lengths.demonstrations:
        updates.append(Sequences(_demonstrations_an_update(config), 1, 1, shown.tokens - 1))
    size = config.evaluation.n_samples_per_eval_prompt
    response = lengths.response(config, config.eval_sampling)
    rollouts += [sequences(own.rows, size, own, response) for own in lengths.eval_sets.values()]
    return Workload(
        () if config.replay.debug_rollout_only else tuple(one for one in updates if one.count),
        tuple(rollouts) if config.needs_generator else (),
        has_one_turn=not config.episodes.is_on,
    )


def episode_tokens(config: Config, limit: LengthLimit) -> int:
    tokens = config.episodes.rollout_max_context_len or limit.tokens
    return _ASSUMED_CONTEXT if tokens == math.inf else int(tokens)


def describe_workload(config: Config, lengths: Lengths, limit: LengthLimit) -> Iterator[str]:
    """Yields the lengths that the estimate is for, each with where it comes from."""
    if config.episodes.is_on:
        origin = "assumed" if limit.tokens == math.inf else f"the model's {limit.name}"
        origin = "--rollout-max-context-len" if config.episodes.rollout_max_context_len else origin
        yield f"episodes of {episode_tokens(config, limit):,} tokens ({origin})"
    else:
        sets = [("prompts", lengths.prompts, config.train_sampling)]
        sets += [
            (f"{n} prompts", own, config.eval_sampling) for n, own in lengths.eval_sets.items()
        ]
        for name, prompts, sampling in sets:
            if prompts:
                yield (
                    f"{name} of {prompts.tokens:,} tokens ({prompts.basis}) with responses of "
                    f"{lengths.response(config, sampling):,}"
                )
    if shown := lengths.demonstrations:
        yield f"demonstrations of {shown.tokens:,} tokens ({shown.basis})"


def _updates_a_pass(config: Config) -> int:
    return config.batch.updates_per_step // config.batch.grpo_iterations


def _demonstrations_an_update(config: Config) -> int:
    if config.is_supervised:
        return config.batch.rows_per_supervised_step
    count = demonstration_count(config.batch.samples_per_step, config.mix.expert_data_ratio)
    return -(-count // _updates_a_pass(config))
