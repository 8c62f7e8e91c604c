"""Scores samples on the rank that holds them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from megatron_rl.errors import SharedRunError
from megatron_rl.rewards.dialects import Progress
from megatron_rl.rewards.outcomes import Outcome
from megatron_rl.rewards.suite import Reward
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import FAILURE_KEY, Sample


class _Tally(NamedTuple):
    """What a rank tells the others about its samples."""

    samples: int
    unscored: int
    failures: list[tuple[int, str]]  # The first only, with its sample's index.
    values: dict[str, list[float]]  # Of each function, and of the further numbers that it gave.
    recurring: list[tuple[int, str]]  # For each sample that has only failures which are noted once.


@dataclass(frozen=True)
class Scorer:
    """`steps` is the run's length, which some functions ask for."""

    rewards: Sequence[Reward]
    ranks: Ranks
    note: Callable[[str], None] = print
    steps: int = 0
    _noted: list[str] = field(default_factory=list, init=False)

    def score(
        self, samples: Sequence[Sample], steps_done: int = 0
    ) -> tuple[list[Sample], dict[str, float]]:
        """Collective. Each rank passes whole groups of its own, and gets them back with rewards.

        Also returns each function's means, over the samples of all ranks.
        """
        whole = [sample for sample in samples if sample.finish_reason != "failed"]
        groups = [list(group) for _, group in groupby(whole, lambda sample: sample.group_index)]
        progress = Progress(steps_done, self.steps)
        rows = zip(*(reward.run(groups, progress) for reward in self.rewards), strict=True)
        abstentions = [Outcome()] * len(self.rewards)  # No function sees an episode that failed.
        own = [abstentions if s.finish_reason == "failed" else next(rows) for s in samples]
        scored = [replace(s, reward=self._total(row)) for s, row in zip(samples, own, strict=True)]
        tallies = self.ranks.gather(self._tally(scored, own))
        self._report_failures(tallies)
        values: defaultdict[str, list[float]] = defaultdict(list)
        for name, found in (item for tally in tallies for item in tally.values.items()):
            values[name] += found
        return scored, {f"rewards/{name}/mean": fmean(found) for name, found in values.items()}

    def _total(self, row: Sequence[Outcome]) -> float | None:
        """A function that abstains is left out. One that fails leaves the sample unscored."""
        pairs = zip(self.rewards, row, strict=True)
        terms = [r.weight * outcome.reward for r, outcome in pairs if outcome.reward is not None]
        return sum(terms) if terms and not any(outcome.failure for outcome in row) else None

    def _tally(self, scored: Sequence[Sample], outcomes: Sequence[Sequence[Outcome]]) -> _Tally:
        values, failures = defaultdict(list), []
        recurring: list[tuple[int, str]] = []
        for sample, row in zip(scored, outcomes, strict=True):
            if sample.finish_reason == "failed":
                failures.append(
                    (sample.index, f"an episode failed: {sample.metadata[FAILURE_KEY]}")
                )
            recurs = all(outcome.is_noted_once for outcome in row if outcome.failure)
            for reward, outcome in zip(self.rewards, row, strict=True):
                if outcome.failure and outcome.is_noted_once == recurs:
                    cause = (sample.index, f"{reward.name} {outcome.failure}")
                    (recurring if recurs else failures).append(cause)
                if outcome.reward is not None:
                    values[reward.name].append(outcome.reward)
                for key, value in outcome.details.items():
                    values[f"{reward.name}/{key}"].append(value)
        unscored = sum(sample.reward is None for sample in scored)
        return _Tally(len(scored), unscored, failures[:1], dict(values), recurring)

    def _report_failures(self, tallies: Sequence[_Tally]) -> None:
        if not (unscored := sum(tally.unscored for tally in tallies)):
            return
        failures = [failure for tally in tallies for failure in tally.failures]
        recurring = [failure for tally in tallies for failure in tally.recurring]
        _, cause = min(failures, default=(0, "every reward function returned None"))
        if unscored == (samples := sum(tally.samples for tally in tallies)):
            cause = cause if failures or not recurring else min(recurring)[1]
            raise SharedRunError(f"no sample got a reward: {cause}")
        left_out = f"of {samples} samples got no reward and are left out"
        if others := unscored - len(recurring):
            self.note(f"{others} {left_out}: {cause}")
        if recurring and not self._noted:
            self._noted.append(min(recurring)[1])
            self.note(f"{len(recurring)} {left_out}, which is noted only once: {self._noted[0]}")
