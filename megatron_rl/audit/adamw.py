"""What AdamW would have done with no gradient, beside what it did.

docs/audit.md derives the tolerances.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 2.0**-23
_SMALLEST = 2.0**-126  # Below this, some hardware flushes to zero.


class Moments(NamedTuple):
    """A slab of one parameter, in fp32."""

    master: Tensor
    first: Tensor
    second: Tensor


@dataclass(frozen=True)
class ParamGroup:
    betas: tuple[float, float]
    eps: float
    weight_decay: float

    def step(self, first: Tensor, second: Tensor, count: int, lr: float) -> Tensor:
        """What update number `count` subtracts, given the moments after it."""
        first_bias, second_bias = (1 - beta**count for beta in self.betas)
        return first.mul(lr / first_bias).div_(second.div(second_bias).sqrt_().add_(self.eps))

    def longest_step(self, count: int) -> float:
        """Of update number `count`, in learning rates, by the Cauchy-Schwarz inequality."""
        first, second = self.betas
        if first**2 >= second:
            return math.inf
        ratio = first**2 / second
        squares = (1 - ratio**count) / (1 - ratio) * (1 - second**count) / (1 - second)
        return (1 - first) / (1 - first**count) * math.sqrt(squares)

    @property
    def slack(self) -> float:
        """A step's relative error, where an optimizer rounds the betas to fp32."""
        return EPSILON * (16 + sum(1 / (1 - beta) for beta in self.betas))


@dataclass
class Movement:
    """Counts of elements and sums of squares, over the whole model."""

    elements: int = 0
    not_finite: int = 0
    had_momentum: int = 0
    moments_changed: int = 0
    masters_changed: int = 0
    fresh_moments: int = 0  # Unlike the counterfactual, beyond rounding.
    fresh_masters: int = 0
    should_move: int = 0  # The last update's step is larger than rounding.
    unexplained_masters: int = 0
    unexplained_second_moments: int = 0  # This and the next are for a single update.
    gradient_squares: float = 0.0
    resolution_squares: float = 0.0  # Of the largest gradient that rounding could hide.
    weights_changed: int = 0  # In the model's own precision.
    stale_weights: int = 0  # Not their masters, rounded.

    def add(
        self, before: Moments, after: Moments, group: ParamGroup, done: int, rates: Sequence[float]
    ) -> None:
        """`rates` has the learning rate of each update since `done` were made."""
        self.elements += before.master.numel()
        if not all(tensor.sum().isfinite() for tensor in (*before, *after)):
            self.not_finite += sum(_count(~tensor.isfinite()) for tensor in (*before, *after))
        self.had_momentum += _count(before.first)
        self.moments_changed += _count(before.first != after.first)
        self.masters_changed += _count(before.master != after.master)
        if not rates:
            return

        idle, travelled = counterfactual(before, group, done, rates)
        room = Moments(
            _master_room(before.master, after.master, travelled, group, len(rates)),
            *(tensor.abs().mul_(4 * EPSILON * len(rates)).add_(_SMALLEST) for tensor in before[1:]),
        )
        masters, first, second = (_beyond(*three) for three in zip(after, idle, room, strict=True))
        self.fresh_masters += _count(masters)
        self.fresh_moments += _count(first | second)
        blur = room.first.div_(1 - group.betas[0]).div_(group.betas[0] ** (len(rates) - 1) or 1)
        self.resolution_squares += _squares(blur)

        step = group.step(after.first, after.second, done + len(rates), rates[-1])
        # The last step is known. Of any before it, only how long they can have been.
        unknown = sum(lr * group.longest_step(n) for n, lr in enumerate(rates[:-1], done + 1) if lr)
        step_room = _master_room(before.master, after.master, step.abs(), group, len(rates))
        self.should_move += _count(step.abs() > step_room)
        implied = before.master * math.prod(1 - lr * group.weight_decay for lr in rates) - step
        self.unexplained_masters += _count(
            _beyond(after.master, implied, step_room + 1.01 * unknown)
        )
        if len(rates) == 1:
            self._add_gradient(after, idle, room.second, blur, group)

    def add_weights(self, before: Tensor, after: Tensor, master: Tensor) -> None:
        self.weights_changed += _count(before != after)
        self.stale_weights += _count(after != master.to(after.dtype))

    def _add_gradient(
        self, after: Moments, idle: Moments, room: Tensor, blur: Tensor, group: ParamGroup
    ) -> None:
        """Recovers it from the first moment, and holds the second against that."""
        gradient = (after.first - idle.first).div_(1 - group.betas[0]).abs_()
        self.gradient_squares += _squares(gradient)
        blur = blur.add(gradient, alpha=group.slack)
        share = 1 - group.betas[1]
        room = room + share * blur * (2 * gradient + blur)
        implied = idle.second.addcmul(gradient, gradient, value=share)
        self.unexplained_second_moments += _count(_beyond(after.second, implied, room))


def counterfactual(
    state: Moments, group: ParamGroup, done: int, rates: Sequence[float]
) -> tuple[Moments, Tensor]:
    """The state after updates with a zero gradient, and the length of their steps."""
    master, first, second = state
    travelled = torch.zeros_like(master)
    for count, lr in enumerate(rates, done + 1):
        first, second = first * group.betas[0], second * group.betas[1]
        step = group.step(first, second, count, lr)
        master = master.mul(1 - lr * group.weight_decay).sub_(step)
        travelled += step.abs_()
    return Moments(master, first, second), travelled


def _master_room(
    before: Tensor, after: Tensor, steps: Tensor, group: ParamGroup, count: int
) -> Tensor:
    size = torch.maximum(before.abs(), after.abs())
    return size.mul_(3 * EPSILON * count).add_(steps, alpha=group.slack * count).add_(_SMALLEST)


def _beyond(actual: Tensor, expected: Tensor, room: Tensor) -> Tensor:
    return (actual - expected).abs_() > room


def _count(tensor: Tensor) -> int:
    return int(tensor.count_nonzero())


def _squares(tensor: Tensor) -> float:
    return float(tensor.double().square_().sum())
