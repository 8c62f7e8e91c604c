"""PPO's advantages and targets from a critic's values, and the critic's own loss."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_rl.algorithms.columns import OLD_VALUE, VALUE, VALUE_TARGET, WEIGHT, LossOutput, Mean
from megatron_rl.config import CriticConfig

Numbers = NDArray[np.float64]


def advantages_and_targets(
    rewards: Numbers, values: Numbers, config: CriticConfig
) -> tuple[Numbers, Numbers]:
    """Each array has one episode's trained tokens, in the order in which they were sampled."""
    gamma, errors = config.gamma, rewards + config.gamma * np.append(values[1:], 0) - values
    if not (alpha := config.length_adaptive_alpha):
        advantages = discounted_sums(errors, gamma * config.lambd)
        return advantages, advantages + values
    lambd = 1 - 1 / max(1, alpha * len(values))
    return discounted_sums(errors, gamma * lambd), discounted_sums(rewards, gamma)


def discounted_sums(terms: Numbers, discount: float) -> Numbers:
    """Returns s[t] = terms[t] + discount x s[t + 1]. Each pass doubles how far the sums reach."""
    sums, reach = terms.copy(), 1
    while reach < len(sums):
        sums[:-reach] += discount**reach * sums[reach:]
        reach *= 2
    return sums


@dataclass(frozen=True)
class Spread:
    """The mean of some numbers, and their squared distances from it. Two add up to their union."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    @classmethod
    def of(cls, numbers: Numbers) -> "Spread":
        if not len(numbers):
            return cls()
        return cls(len(numbers), float(numbers.mean()), float(numbers.var() * len(numbers)))

    def __add__(self, other: "Spread") -> "Spread":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / max(count, 1)
        squares = self.squares + other.squares + gap**2 * self.count * share
        return Spread(count, self.mean + gap * share, squares)

    @property
    def variance(self) -> float:
        return self.squares / max(self.count - 1, 1)

    def whitened(self, numbers: Numbers) -> Numbers:
        return (numbers - self.mean) / np.sqrt(self.variance + 1e-8)


@dataclass(frozen=True)
class ValueLoss:
    clip: float

    @property
    def columns(self) -> tuple[str, ...]:
        return OLD_VALUE, VALUE_TARGET, WEIGHT

    def __call__(self, columns: Mapping[str, Tensor]) -> LossOutput:
        values, old, targets = columns[VALUE], columns[OLD_VALUE], columns[VALUE_TARGET]
        plain = (values - targets).square()
        clipped = (values.clamp(old - self.clip, old + self.clip) - targets).square()
        is_clipped = clipped > plain
        loss = (torch.where(is_clipped, clipped, plain) * columns[WEIGHT]).sum() / 2
        return LossOutput(loss, {}, {"value_clipfrac": Mean(is_clipped.sum(), len(values))})
