"""Scores a batch, each sample on one rank only."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean

from megatron_rl.errors import RunError
from megatron_rl.rewards.suite import Reward
from megatron_rl.rewards.workers import Outcome
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample, SampleMixin


@dataclass(frozen=True)
class Scorer:
    rewards: Sequence[Reward]
    ranks: Ranks
    note: Callable[[str], None] = print

    def score(self, samples: Sequence[Sample]) -> tuple[list[Sample], dict[str, float]]:
        """Collective. All the samples with their rewards, and each function's own mean."""
        groups = [list(group) for _, group in groupby(samples, lambda sample: sample.group_index)]
        share = SampleMixin.split_evenly(groups, self.ranks.size)[self.ranks.rank]
        own = list(zip(*(reward.run(share) for reward in self.rewards), strict=True))
        outcomes = self.ranks.concatenate(own)
        scored = [
            replace(s, reward=self._total(row)) for s, row in zip(samples, outcomes, strict=True)
        ]
        self._report_failures(scored, outcomes)

        metrics = {}
        for place, reward in enumerate(self.rewards):
            if values := [value for row in outcomes if isinstance(value := row[place], float)]:
                metrics[f"rewards/{reward.name}/mean"] = fmean(values)
        return scored, metrics

    def _total(self, row: Sequence[Outcome]) -> float | None:
        """A function that abstains is left out. One that fails leaves the sample unscored."""
        terms = [
            r.weight * v for r, v in zip(self.rewards, row, strict=True) if isinstance(v, float)
        ]
        return sum(terms) if terms and not any(isinstance(value, str) for value in row) else None

    def _report_failures(
        self, scored: Sequence[Sample], outcomes: Sequence[Sequence[Outcome]]
    ) -> None:
        unscored = sum(sample.reward is None for sample in scored)
        if not unscored:
            return
        causes = (
            f"{reward.name} {'' if value[0].islower() else 'raised '}{value}"
            for row in outcomes
            for reward, value in zip(self.rewards, row, strict=True)
            if isinstance(value, str)
        )
        cause = next(causes, "every reward function returned None")
        if unscored == len(scored):
            raise RunError(f"no sample got a reward: {cause}")
        self.note(f"{unscored} of {len(scored)} samples got no reward and are left out: {cause}")
