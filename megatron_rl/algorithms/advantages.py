"""From rewards to advantages."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from megatron_rl.errors import RunError
from megatron_rl.samples import RewardTerms, Sample
from megatron_rl.util.text import excerpt
from megatron_rl.util.user_code import call_with_limit, load_function

ADVANTAGE_FLAG = "--custom-advantage-function-path"
RewardGroups = Sequence[Sequence[float]]
_GDPO_EPSILON = 1e-4  # As in TRL.


def rewards_vary(group: Iterable[float | None]) -> bool:
    return len(set(group) - {None}) > 1


def centred(rewards: Sequence[float]) -> list[float]:
    """Returns Dr. GRPO's advantages. The float mean of equal rewards need not equal them."""
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def standardised(rewards: Sequence[float]) -> list[float]:
    """Returns GRPO's advantages."""
    scale = _scale(rewards)
    return [value / scale for value in centred(rewards)]


def left_out(rewards: Sequence[float]) -> list[float]:
    """Returns RLOO's advantages: each reward, less the mean of the others."""
    count = len(rewards)
    return [value * count / max(count - 1, 1) for value in centred(rewards)]


def standardised_over_batch(groups: RewardGroups) -> RewardGroups:
    """Returns REINFORCE++'s advantages. Centred groups leave the batch no mean to subtract."""
    groups = _each(centred, groups)
    scale = _scale([value for group in groups for value in group])
    return [[value / scale for value in group] for group in groups]


def decoupled(groups: Sequence[Sequence[RewardTerms]]) -> RewardGroups:
    """Returns GDPO's advantages: each reward function is standardised in its group by itself.

    A sample has each function's weight and score. One that abstained leaves it out of that.
    """
    sums = [[0.0] * len(group) for group in groups]
    for group, own in zip(groups, sums, strict=True):
        for terms in zip(*group, strict=True):
            scores = {n: score for n, (_, score) in enumerate(terms) if score is not None}
            scale = _scale(list(scores.values()), _GDPO_EPSILON)
            for n, value in zip(scores, centred(list(scores.values())), strict=True):
                own[n] += terms[n][0] * value / scale
    scale = _scale([value for own in sums for value in own], _GDPO_EPSILON)
    return [[value / scale for value in own] for own in sums]


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """Returns DAPO's penalty, which is 0 up to the buffer, and -1 at the limit."""
    return -min(max(length - (limit - buffer), 0) / buffer, 1)


def _scale(values: Sequence[float], epsilon: float = 1e-6) -> float:
    return (statistics.stdev(values) if len(values) > 1 else 0) + epsilon


def _each(estimate: Callable[[Sequence[float]], list[float]], groups: RewardGroups) -> RewardGroups:
    return [estimate(group) for group in groups]


ESTIMATORS: dict[str, Callable[[RewardGroups], RewardGroups]] = {
    **dict.fromkeys(["grpo", "gspo", "cispo"], partial(_each, standardised)),
    "dr_grpo": partial(_each, centred),
    "rloo": partial(_each, left_out),
    "reinforce_plus_plus_baseline": standardised_over_batch,
    "ppo": lambda rewards: rewards,  # The critic makes each token's advantage of them.
}


def users_advantages(path: str, groups: list[list[Sample]]) -> RewardGroups:
    function = load_function(path, ADVANTAGE_FLAG)
    result = call_with_limit(ADVANTAGE_FLAG, lambda: function([list(group) for group in groups]))
    try:
        advantages = [[float(value) for value in group] for group in result]
        is_finite = all(math.isfinite(value) for group in advantages for value in group)
        if is_finite and list(map(len, advantages)) == list(map(len, groups)):
            return advantages
    except (TypeError, ValueError):
        pass
    raise RunError(
        f"{ADVANTAGE_FLAG} must return a list for each group, with a finite number for each "
        f"sample, not {excerpt(repr(result))}"
    )
