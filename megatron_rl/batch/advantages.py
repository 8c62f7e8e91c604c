"""Decides which of a step's samples are trained on, and with what advantage."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from megatron_rl.algorithms.advantages import (
    ESTIMATORS,
    RewardGroups,
    decoupled,
    overlong_penalty,
    rewards_vary,
    users_advantages,
)
from megatron_rl.batch.share import SampleShare
from megatron_rl.batch.table import SampleTable
from megatron_rl.config import LossConfig
from megatron_rl.config.tasks import metric_prefix
from megatron_rl.errors import SharedRunError
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import RewardTerms
from megatron_rl.util.text import excerpt


@dataclass(frozen=True)
class Advantages:
    """`places` are in the step's table, with each group's together."""

    places: list[int]
    values: list[float]
    metrics: dict[str, float]


def estimate_advantages(
    samples: SampleShare, loss: LossConfig, response_limits: Mapping[str, int], ranks: Ranks
) -> Advantages:
    """A sample without a reward is counted, and takes no part in its group or in training.

    The table is enough, except for a user's own function. With one, this is collective.
    """
    table = samples.table
    raw = {place: reward for place, reward in enumerate(table.rewards()) if reward is not None}
    penalties = _length_penalties(table, raw, loss, response_limits)
    rewards = {place: reward + penalties.get(place, 0) for place, reward in raw.items()}
    groups = table.groups(rewards)
    varying = [group for group in groups if rewards_vary(rewards[place] for place in group)]
    constant_groups, scored_groups = len(groups) - len(varying), len(groups)
    by_task = _task_metrics(table, groups, varying, response_limits)
    if loss.grpo_filter_groups_with_same_reward:
        groups = varying
    values: Sequence[Sequence[float]]
    if loss.opd_teacher_only:
        values = [[0.0] * len(group) for group in groups]
    elif path := loss.custom_advantage_function_path:
        values = _ask_user(path, samples, groups, rewards, ranks)
    elif loss.advantage_estimator == "gdpo":
        values = decoupled([_reward_terms(table, group, penalties) for group in groups])
    else:
        estimate = ESTIMATORS[loss.advantage_estimator]
        values = estimate([[rewards[place] for place in group] for group in groups])
    places = [place for group in groups for place in group]
    metrics: dict[str, float] = {
        "experience_pipeline/experience_count": len(places),
        "experience_pipeline/filtered_count": len(rewards) - len(places),
        "experience_pipeline/zero_variance_groups": constant_groups,
        "experience_pipeline/zero_variance_ratio": constant_groups / max(scored_groups, 1),
        "experience_pipeline/reward_failures": int(table.has_failed.sum()),
        "experience_pipeline/unscored": len(table) - len(rewards),
    }
    return Advantages(places, [value for group in values for value in group], metrics | by_task)


def _task_metrics(
    table: SampleTable, scored: list[list[int]], varying: list[list[int]], names: Iterable[str]
) -> dict[str, float]:
    metrics: dict[str, float] = {f"{metric_prefix(name)}prompts": 0 for name in names if name}
    counts, varied = (Counter(table.task[g[0]] for g in groups) for groups in (scored, varying))
    for name, own in table.named_tasks().items():
        found = {
            "prompts": len(own.groups()),
            "zero_variance_ratio": (counts[name] - varied[name]) / max(counts[name], 1),
            "reward_failures": int(own.has_failed.sum()),
            "unscored": int(own.is_unscorable.sum()),
        }
        metrics |= {metric_prefix(name) + key: value for key, value in found.items()}
    return metrics


def _reward_terms(
    table: SampleTable, group: list[int], penalties: Mapping[int, float]
) -> list[RewardTerms]:
    """The length penalty is one more function. A failed sample is the worst in all the others."""
    given = [terms for terms in table.reward_terms[group] if terms]
    if len(set(map(len, given))) > 1:
        raise SharedRunError("the samples of a group differ in their number of reward_terms")
    worst = tuple(
        (own[0][0], (min if own[0][0] > 0 else max)(score or 0.0 for _, score in (*own, (0, 0))))
        for own in zip(*given, strict=True)
    )
    alone = [((1.0, float(table.reward[place])),) for place in group]
    terms = [table.reward_terms[place] or worst for place in group] if given else alone
    return [(*own, (1.0, penalties.get(p))) for p, own in zip(group, terms, strict=True)]


def _length_penalties(
    table: SampleTable, rewards: Collection[int], loss: LossConfig, limits: Mapping[str, int]
) -> dict[int, float]:
    if not (buffer := loss.overlong_buffer_len):
        return {}
    lengths, factor = table.sampled_length.tolist(), loss.overlong_penalty_factor
    for task in sorted(set(table.task) - limits.keys()):
        raise SharedRunError(
            f"--overlong-buffer-len needs the limit of each sample's task, and this run has no "
            f"task {excerpt(repr(task), 60)}; give it the recorded run's `tasks`"
        )
    penalties = {
        p: factor * overlong_penalty(lengths[p], limits[table.task[p]], buffer) for p in rewards
    }
    worst_of_step = min(penalties.values(), default=0.0)
    for group in table.groups(rewards):
        # With only its own penalty, an attempt that crashes early would be its group's best. A
        # critic also compares groups, so one that has only failures must not beat the others.
        all_failed = table.has_failed[group].all()
        worst = worst_of_step if all_failed else min(penalties[place] for place in group)
        penalties |= {place: worst for place in group if table.has_failed[place]}
    return penalties


def _ask_user(
    path: str,
    samples: SampleShare,
    groups: list[list[int]],
    rewards: dict[int, float],
    ranks: Ranks,
) -> RewardGroups:
    """The function gets whole samples on every rank, so only a run that has one pays for them."""
    found = samples.fetch([place for group in groups for place in group], ranks)
    whole = [[replace(found.pop(p).sample(), reward=rewards[p]) for p in group] for group in groups]
    # Ranks that share a model would otherwise disagree, if the function draws random numbers.
    return ranks.broadcast(users_advantages(path, whole), 0)
