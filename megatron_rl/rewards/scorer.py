"""Scores samples on the rank that holds them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from statistics import fmean

from megatron_rl.errors import SharedRunError
from megatron_rl.rewards.dialects import Progress
from megatron_rl.rewards.outcomes import Outcome
from megatron_rl.rewards.suite import Reward
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample


@dataclass(frozen=True)
class Scorer:
    """`steps` is the run's length, which some functions ask for."""

    rewards: Sequence[Reward]
    ranks: Ranks
    note: Callable[[str], None] = print
    steps: int = 0

    def score(
        self, samples: Sequence[Sample], steps_done: int = 0
    ) -> tuple[list[Sample], dict[str, float]]:
        """Collective. Each rank passes whole groups of its own, and gets them back with rewards.

        Also returns each function's means, over the samples of all ranks.
        """
        groups = [list(group) for _, group in groupby(samples, lambda sample: sample.group_index)]
        progress = Progress(steps_done, self.steps)
        own = list(zip(*(reward.run(groups, progress) for reward in self.rewards), strict=True))
        pairs = list(zip(samples, own, strict=True))
        numbered = self.ranks.concatenate([(sample.index, row) for sample, row in pairs])
        outcomes = [row for _, row in sorted(numbered, key=itemgetter(0))]
        self._report_failures(outcomes)
        return [replace(s, reward=self._total(row)) for s, row in pairs], self._means(outcomes)

    def _total(self, row: Sequence[Outcome]) -> float | None:
        """A function that abstains is left out. One that fails leaves the sample unscored."""
        pairs = zip(self.rewards, row, strict=True)
        terms = [r.weight * outcome.reward for r, outcome in pairs if outcome.reward is not None]
        return sum(terms) if terms and not any(outcome.failure for outcome in row) else None

    def _means(self, outcomes: Sequence[Sequence[Outcome]]) -> dict[str, float]:
        values = defaultdict(list)
        for row in outcomes:
            for reward, outcome in zip(self.rewards, row, strict=True):
                if outcome.reward is not None:
                    values[reward.name].append(outcome.reward)
                for key, value in outcome.details.items():
                    values[f"{reward.name}/{key}"].append(value)
        return {f"rewards/{name}/mean": fmean(found) for name, found in values.items()}

    def _report_failures(self, outcomes: Sequence[Sequence[Outcome]]) -> None:
        unscored = sum(self._total(row) is None for row in outcomes)
        if not unscored:
            return
        causes = (
            f"{reward.name} {outcome.failure}"
            for row in outcomes
            for reward, outcome in zip(self.rewards, row, strict=True)
            if outcome.failure
        )
        cause = next(causes, "every reward function returned None")
        if unscored == len(outcomes):
            raise SharedRunError(f"no sample got a reward: {cause}")
        self.note(f"{unscored} of {len(outcomes)} samples got no reward and are left out: {cause}")
