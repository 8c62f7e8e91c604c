"""The pool's policies: how many prompts a step draws, when it ends, and what it trains on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from megatron_rl.algorithms.advantages import rewards_vary
from megatron_rl.batch.share import SampleShare
from megatron_rl.batch.table import Integers, SampleTable
from megatron_rl.config import BatchConfig
from megatron_rl.data.shares import Shares
from megatron_rl.rollout.metrics import rollout_metrics
from megatron_rl.rollout.worker import Round

Selection = tuple[SampleShare, dict[str, float]]  # With the policy's own metrics.
Tasks = NDArray[np.str_]


class PoolPolicy(Protocol):
    """It decides from the samples' table alone, so every rank decides alike."""

    @property
    def needs_rewards(self) -> bool: ...

    def prompts_wanted(self, finished: Sequence[Round], step: int) -> Counter[str]:
        """Returns how many the pool draws next of each task, and none once it holds that step."""

    def select(self, samples: SampleShare, rounds: int, step: int) -> Selection:
        """Returns those that the step trains on."""


@dataclass(frozen=True)
class Synchronous:
    """A step draws its prompts, waits for all of their samples, and trains on them all."""

    groups: int
    shares: Shares
    needs_rewards = False

    def prompts_wanted(self, finished: Sequence[Round], step: int) -> Counter[str]:
        return Counter() if finished else self.shares.of_step(step, self.groups)

    def select(self, samples: SampleShare, rounds: int, step: int) -> Selection:
        return samples, {}


@dataclass(frozen=True)
class DynamicSampling:
    """DAPO's: a step keeps drawing prompts until enough of its groups have rewards that vary."""

    groups: int
    round_size: int
    max_rounds: int
    shares: Shares
    needs_rewards = True

    def prompts_wanted(self, finished: Sequence[Round], step: int) -> Counter[str]:
        """The tasks that are still short share a round, as they share the step."""
        quotas = self.shares.of_step(step, self.groups)
        tables = [one.samples.table for one in finished]
        varying = Counter(task for table in tables for task, varies in _variety(table) if varies)
        short = {task: quota for task, quota in quotas.items() if varying[task] < quota}
        if not short or len(finished) >= self.max_rounds:
            return Counter()
        return Shares(short).counts(0, self.round_size)

    def select(self, samples: SampleShare, rounds: int, step: int) -> Selection:
        """Takes the first groups that vary. Others make up a task's shortfall."""
        groups, variety = samples.table.groups(), _variety(samples.table)
        room, chosen = self.shares.of_step(step, self.groups), []
        for number in sorted(range(len(groups)), key=lambda number: not variety[number][1]):
            room[task := variety[number][0]] -= 1
            chosen += [number] if room[task] >= 0 else []
        metrics = rollout_metrics(samples.table)  # Of all, since those that are kept are biased.
        metrics["experience_pipeline/sampling_rounds"] = rounds
        metrics["experience_pipeline/discarded_groups"] = len(groups) - self.groups
        return samples.select([p for number in sorted(chosen) for p in groups[number]]), metrics


def _variety(table: SampleTable) -> list[tuple[str, bool]]:
    """Returns each group's task, and whether its rewards vary."""
    pairs = zip(table.groups(), table.group_rewards(), strict=True)
    return [(table.task[group[0]], rewards_vary(rewards)) for group, rewards in pairs]


@dataclass(frozen=True, kw_only=True)
class Partial:
    """A step takes the oldest finished groups of a larger pool, and the others go on in the next.

    Its arrays have an entry for each group in the pool, the oldest first. A group's age is the
    staleness that its first token would have if this step trained on it.
    """

    groups: int
    size: int
    slice_len: int
    staleness: int
    counts_ticks: bool = True
    rounds: int | None = None  # Of dynamic sampling: a step may draw the pool so many times.
    shares: Shares = field(default_factory=Shares)
    needs_rewards = True

    def prompts_wanted(self, finished: Sequence[Round], step: int) -> Counter[str]:
        return Counter() if finished else self.shares.counts(step * self.groups, self.size)

    def most_discards(self, step: int) -> Counter[str]:
        """Of each task's groups with equal rewards."""
        drawn = {task: n * (self.rounds or 0) for task, n in self.prompts_wanted((), step).items()}
        return Counter(drawn) - self.shares.of_step(step, self.groups)

    def choose(
        self, ages: Integers, tasks: Tasks, is_finished: NDArray[np.bool_], step: int
    ) -> list[int] | None:
        """Returns the places of the step's groups, if it may end now."""
        quotas = self.shares.of_step(step, self.groups).items()
        found = [np.flatnonzero(is_finished & (tasks == task))[:quota] for task, quota in quotas]
        if len(places := np.sort(np.concatenate(found))) < self.groups:
            return None
        may_end = self.can_wait(np.delete(ages, places), np.delete(tasks, places), step)
        return places.tolist() if may_end else None

    def can_wait(self, ages: Integers, tasks: Tasks, step: int) -> bool:
        """Whether later steps can train on all of these in time, if they take them in order."""
        first = (step + 1) * self.groups
        for task in self.shares.names:
            own = ages[tasks == task]
            for age in np.unique(own).tolist():
                in_time = self.shares.counts(first, max(self.staleness - age, 0) * self.groups)
                if np.flatnonzero(own == age)[-1] >= in_time[task]:
                    return False
        return True

    def select(self, samples: SampleShare, rounds: int, step: int) -> Selection:
        """The groups that were discarded come last."""
        if not self.most_discards(step):
            return samples, {}
        groups = samples.table.groups()
        metrics = rollout_metrics(samples.table)
        metrics["experience_pipeline/discarded_groups"] = len(groups) - self.groups
        return samples.select([p for group in groups[: self.groups] for p in group]), metrics


def pool_policy(batch: BatchConfig, shares: Shares) -> PoolPolicy:
    groups, size = batch.grpo_prompts_per_step, batch.groups_at_once
    rounds = batch.dynamic_sampling_max_rounds
    if batch.partial_rollout:
        return Partial(
            groups=groups,
            size=size,
            slice_len=batch.partial_rollout_slice_len,
            staleness=batch.max_weight_staleness,
            counts_ticks=batch.partial_rollout_clock == "tokens",
            rounds=rounds,
            shares=shares,
        )
    return DynamicSampling(groups, size, rounds, shares) if rounds else Synchronous(groups, shares)
