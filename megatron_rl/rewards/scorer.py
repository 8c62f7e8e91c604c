"""Scores a batch, each sample on one rank only."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample, SampleMixin


@dataclass(frozen=True)
class Scorer:
    reward: Callable[[Sample], float]
    ranks: Ranks

    def score(self, samples: Sequence[Sample]) -> list[Sample]:
        """Collective. Every rank gets all the samples back, with their rewards."""
        share = SampleMixin.split_evenly(samples, self.ranks.size)[self.ranks.rank]
        rewards = self.ranks.concatenate([self.reward(sample) for sample in share])
        return [replace(s, reward=reward) for s, reward in zip(samples, rewards, strict=True)]
