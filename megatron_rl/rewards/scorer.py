"""Scores samples on the rank that holds them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from megatron_rl.errors import SharedRunError
from megatron_rl.record import Record
from megatron_rl.rewards.dialects import TrainingProgress
from megatron_rl.rewards.outcomes import FailureReward, episode_failure, lowest_or_0, total_score
from megatron_rl.rewards.scores import Score
from megatron_rl.rewards.suite import Reward
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Fault, Sample
from megatron_rl.util.text import by_kind, commonest

_MOST_NOTES = 20  # Causes that quote the response may all differ.


class _Failure(NamedTuple):
    sample: int
    fault: Fault
    cause: str


class _Missing(NamedTuple):
    """A function gave no score where one counts."""

    lowest_in_group: float | None  # Of that function's scores.
    keys: frozenset[str]  # Of the further numbers that it gave anyway.


class _Tally(NamedTuple):
    """What a rank tells the others about its samples."""

    rewards: list[float]  # Of those that were scored.
    failures: list[_Failure]
    values: dict[tuple[str, str], list[float]]  # By function, and by the further number's key.
    missing: dict[str, list[_Missing]]  # By function.


@dataclass(frozen=True)
class Scorer:
    """`steps` is the run's length, which some functions ask for."""

    rewards: Sequence[Reward]
    ranks: Ranks
    note: Callable[[str], None] = print
    steps: int = 0
    failure_reward: float | None = None
    # An evaluation counts every attempt, and a teacher can train a sample that has no score.
    counts_unscorable: bool = False
    noted: set[str] = field(default_factory=set)  # The kinds of cause.

    def score(
        self, records: Sequence[Record], steps_done: int = 0
    ) -> tuple[list[Record], dict[str, float]]:
        """Collective. Each rank passes whole groups of its own, and gets them back with rewards.

        Also returns each function's means, over the samples of all ranks.
        """
        return self.settle(records, self.run(records, steps_done))

    def settle(
        self, records: Sequence[Record], rows: Sequence[Sequence[Score]]
    ) -> tuple[list[Record], dict[str, float]]:
        """Collective. Like `score`, for samples whose functions have been run."""
        totals = self.totals(records, rows)
        tallies = self.ranks.gather(self._tally([one.info for one in records], rows, totals))
        rewards = [reward for tally in tallies for reward in tally.rewards]
        self._report(sorted(one for tally in tallies for one in tally.failures), len(rewards))
        rule = self._failure_rule(rewards)
        remaining = iter(totals)
        settled = (rule.settle(g, [next(remaining) for _ in g]) for g in _groups(records))
        return [record for group in settled for record in group], _means(tallies)

    def settle_alone(
        self, group: Sequence[Record], rows: Sequence[Sequence[Score]]
    ) -> list[Record]:
        """Like `settle` for one group, but for the reward of a group in which all have failed."""
        return self._failure_rule([]).settle(group, self.totals(group, rows))

    def run(self, records: Sequence[Record], steps_done: int) -> list[Sequence[Score]]:
        """Returns each function's score for each sample. None sees an episode that failed."""
        progress = TrainingProgress(steps_done, self.steps)
        failures = list(map(episode_failure, records))
        sound = [one for one, failure in zip(records, failures, strict=True) if not failure]
        groups = _groups(sound)
        rows = zip(*(reward.run(groups, progress) for reward in self.rewards), strict=True)
        return [[failure] * len(self.rewards) if failure else next(rows) for failure in failures]

    def totals(self, records: Sequence[Record], rows: Sequence[Sequence[Score]]) -> list[Score]:
        return [
            total_score(
                record, [(r.name, r.weight, s) for r, s in zip(self.rewards, row, strict=True)]
            )
            for record, row in zip(records, rows, strict=True)
        ]

    def _failure_rule(self, rewards: Sequence[float]) -> FailureReward:
        return FailureReward(
            given=self.failure_reward,
            lowest=lowest_or_0(rewards),
            covers_unscorable=self.counts_unscorable,
        )

    def _tally(
        self, samples: Sequence[Sample], rows: Sequence[Sequence[Score]], totals: Sequence[Score]
    ) -> _Tally:
        rewards, failures, values, missing = [], [], defaultdict(list), defaultdict(list)
        lowest: dict[tuple[str, int], float] = {}
        for sample, row in zip(samples, rows, strict=True):
            for reward, score in zip(self.rewards, row, strict=True):
                if score.reward is not None:
                    own = reward.name, sample.group_index
                    lowest[own] = min(score.reward, lowest.get(own, 0.0))
        for sample, row, total in zip(samples, rows, totals, strict=True):
            if total.reward is not None:
                rewards.append(total.reward)
            else:
                failures.append(_Failure(sample.index, total.fault, total.failure or ""))
            counts = total.failure and (total.fault != "unscorable" or self.counts_unscorable)
            has_none = all(score.reward is None for score in row)
            for reward, score in zip(self.rewards, row, strict=True):
                if score.reward is not None:
                    values[reward.name, ""].append(score.reward)
                elif counts and (score.failure or has_none):
                    keys = frozenset(f"/{key}" for key in score.details)
                    in_group = lowest.get((reward.name, sample.group_index))
                    missing[reward.name].append(_Missing(in_group, keys))
                for key, value in score.details.items():
                    values[reward.name, f"/{key}"].append(value)
        return _Tally(rewards, failures, dict(values), dict(missing))

    def _report(self, failures: Sequence[_Failure], scored: int) -> None:
        if not scored and is_outage([one.fault for one in failures]):
            faults = [one.cause for one in failures if one.fault != "limit"]
            raise SharedRunError(f"no sample got a reward: {commonest(faults)}")
        for is_unscorable, fate in ((False, "got the failure reward"), (True, "are unscorable")):
            causes = (one.cause for one in failures if (one.fault == "unscorable") == is_unscorable)
            for kind, alike in by_kind(causes).items():
                if kind not in self.noted and len(self.noted) < _MOST_NOTES:
                    self.noted.add(kind)
                    share = f"{len(alike)} of {scored + len(failures)} samples"
                    self.note(f"{share} {fate}, for a cause that is noted only once: {alike[0]}")


def is_outage(faults: Sequence[Fault]) -> bool:
    """Takes the faults of a step without any reward, which ends the run if they mean broken code.

    A policy may well overrun a limit in a whole step.
    """
    return 2 * sum(fault != "limit" for fault in faults) >= len(faults) > 0


def _groups(records: Sequence[Record]) -> list[list[Record]]:
    return [list(group) for _, group in groupby(records, lambda one: one.info.group_index)]


def _means(tallies: Sequence[_Tally]) -> dict[str, float]:
    """A failed attempt counts at the function's own failure reward, and as 0 in a share.

    No value can stand in for it in a measure such as a length or an error.
    """
    values: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for key, found in (item for tally in tallies for item in tally.values.items()):
        values[key] += found
    means = {}
    for (name, suffix), found in values.items():
        missing = [one for tally in tallies for one in tally.missing.get(name, ())]
        if not suffix:
            lowest = lowest_or_0(found)
            found += [lowest if own is None else own for own, _ in missing]
        elif all(0 <= value <= 1 for value in found):
            found += [0.0 for one in missing if suffix not in one.keys]
        means[f"rewards/{name}{suffix}/mean"] = fmean(found)
    return means
