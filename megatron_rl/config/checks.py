"""Checks across sections. They need no model and no torch, so they answer at once."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from megatron_rl.config import ARITHMETIC, Config, Mode
from megatron_rl.config.conflicts import conflicts_in_tasks, replay_conflicts, supervised_conflicts
from megatron_rl.config.generation import CURRICULUM
from megatron_rl.config.implied import with_implied
from megatron_rl.config.notes import (
    EVALUATION_SCHEDULE,
    idle_notes,
    idle_without_prompts,
    start_notes,
)
from megatron_rl.config.peer_flags import IGNORED, PASS_THROUGH
from megatron_rl.config.sections import in_any_task
from megatron_rl.config.settings import flag_name, names_in
from megatron_rl.config.storage import NEED_CHECKPOINTS
from megatron_rl.config.tasks import of_task
from megatron_rl.util.problems import Problems

_EVALUATION_LAYOUT = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "distributed_timeout_minutes",
)


def checked(config: Config) -> tuple[Config, list[str]]:
    problems = Problems()
    result = check_for_training(config, problems)
    problems.refuse(config.origin.spellings)
    return result


def check_for_training(config: Config, problems: Problems) -> tuple[Config, list[str]]:
    """Returns the config with what follows from it filled in, and the notes for start-up."""
    config = _checked_as_given(config, problems)
    problems.add(*_missing_in_tasks(config))
    return config, [*config.origin.notes, *start_notes(config)]


def check_for_planning(config: Config, problems: Problems) -> tuple[Config, list[str]]:
    """A plan needs no data, reward, length or folder, so it only notes that they are missing."""
    missing = []
    if not config.saving.save and any(map(config.is_set, ("save_interval", *NEED_CHECKPOINTS))):
        # A recipe says how often to save, and leaves the folder to the launch.
        config = config.changed(save="DIR")
        missing.append("name a folder with --save")
    config = _checked_as_given(config, problems)
    notes = [f"before you train, {problem}" for problem in (*missing, *_missing_in_tasks(config))]
    return config, [*config.origin.notes, *notes, *start_notes(config)]


def _checked_as_given(config: Config, problems: Problems) -> Config:
    problems.add(*supervised_conflicts(config))
    config = with_implied(config, problems)
    if not config.model.hf_checkpoint:
        problems.add("name the model with --hf-checkpoint")
    problems.add(*replay_conflicts(config), *conflicts_in_tasks(config))
    problems.add(*in_any_task(config, _nothing_to_learn))
    if config.evaluation.save_scores:
        problems.add("--save-scores is for `megatron-rl eval`")
    return config


def check_for_evaluation(config: Config, problems: Problems) -> tuple[Config, list[str]]:
    """What only training uses is named in a note, and put back to its default."""
    kept = {"load", "ckpt_step", "save", "save_debug_rollout_data", *_EVALUATION_LAYOUT}
    kept.add("eval_expert_data")
    training = [config.layout, config.optimizer, config.batch, config.loss, config.mix]
    training += [config.critic]
    training += [config.placement, config.saving, config.monitoring, config.replay]
    unused = [name for name in names_in(*training) if name not in kept]
    unused += ["prompt_data", "rollout_shuffle", *CURRICULUM, *EVALUATION_SCHEDULE]
    given = [flag_name(name) for name in (*unused, *PASS_THROUGH) if config.is_set(name)]
    defaults = Config()
    config = config.changed(**{name: defaults.get(name) for name in unused})
    megatron = {k: v for k, v in config.megatron.items() if k not in PASS_THROUGH}
    config = replace(config, megatron=megatron).changed(debug_rollout_only=True)
    config = with_implied(_with_evaluated_tasks(config, unused), problems)
    if not (config.model.hf_checkpoint or config.saving.load or config.saving.save):
        problems.add("name the model with --hf-checkpoint, or a checkpoint with --load")
    has_prompts = config.paths("eval_prompt_data")
    if not (has_prompts or config.mix.eval_expert_data):
        problems.add(
            "name the prompts with --eval-prompt-data NAME PATH, or answers with --eval-expert-data"
        )
    missing = in_any_task(
        config, lambda own: own.reward.missing(episodes_may_score=own.episodes.passes_rows)
    )
    problems.add(*(missing if has_prompts else ()), *conflicts_in_tasks(config))
    notes = [*config.origin.notes, *([f"only training uses {', '.join(given)}"] if given else [])]
    notes += idle_notes(config, {name: entry.why for name, entry in IGNORED.items()})
    if not has_prompts:
        notes += idle_notes(config, idle_without_prompts(config))
    return config, notes


def _with_evaluated_tasks(config: Config, unused: Collection[str]) -> Config:
    tasks = {
        name: replace(task, own={k: v for k, v in task.own.items() if k not in unused})
        for name, task in config.tasks.items()
        if config.by_task[name].evaluation.eval_prompt_data
    }
    return replace(config, tasks=tasks)


def _missing_in_tasks(config: Config) -> Iterator[str]:
    lacking = [name for name, own in config.by_task.items() if not own.data.prompt_data]
    if config.spec.mode is not Mode.REPLAY and len(lacking) < len(config.tasks):
        yield from (of_task(name, "name its prompts with prompt-data") for name in lacking)
        config = replace(config, tasks={n: t for n, t in config.tasks.items() if n not in lacking})
    yield from in_any_task(config, _missing)


def _missing(config: Config) -> Iterator[str]:
    if config.spec.mode is Mode.REPLAY:
        loss = config.loss
        uses_limit = loss.overlong_buffer_len or loss.loss_aggregation == "seq-mean-token-sum-norm"
        if uses_limit and config.sampling.rollout_max_response_len == config.model.seq_length:
            yield (
                "this loss depends on the room that --seq-length left the recorded responses; "
                "give that as --rollout-max-response-len"
            )
        if not config.batch.train_iters:
            yield "a replay has no epochs; set its number of recordings with --train-iters"
        return
    if not (config.data.prompt_data or config.spec.mode is Mode.SUPERVISED):
        yield (
            f"name the prompts with --prompt-data PATH, or try --prompt-data {ARITHMETIC}; for "
            "supervised fine-tuning, name answers with --expert-data PATH"
        )
    if not (config.batch.train_iters or config.batch.num_epoch):
        yield "set the run's length with --train-iters or --num-epoch"
    if config.spec.generates:
        needs_none = bool(config.episodes.passes_rows or config.loss.opd_teacher_only)
        yield from config.reward.missing(episodes_may_score=needs_none)


def _nothing_to_learn(config: Config) -> Iterator[str]:
    """Refuses a run whose every gradient would be 0. With `--lr 0`, that is what was asked for."""
    loss, replay, sampling = config.loss, config.replay, config.train_sampling
    other_signals = (
        config.mix.expert_data,
        loss.opd_teacher_load,
        loss.custom_advantage_function_path,
        loss.custom_loss_function_path,
        replay.load_debug_rollout_data,
        replay.ci_inject_rollout_data_path,
    )
    if any(other_signals) or not config.spec.trains or not config.optimizer.lr:
        return
    if loss.has_critic:
        if sampling.is_greedy:
            yield "PPO learns from what it tries, and greedy sampling tries nothing"
        return
    result = "so every advantage would be 0 and the rewards would teach nothing"
    if config.batch.grpo_group_size == 1:
        yield f"--grpo-group-size 1 gives a sample no other to compare with, {result}; raise it"
    elif sampling.is_greedy and not config.episodes.is_on:
        flag = "--rl-default-top-k 1" if sampling.temperature else "--rl-default-temperature 0"
        yield (
            f"{flag} makes a group's samples equal, {result}; leave it out, or evaluate greedily "
            "with --eval-temperature 0"
        )
