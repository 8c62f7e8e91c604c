"""From rewards to advantages."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from megatron_rl.config import Config
from megatron_rl.errors import RunError
from megatron_rl.samples import Sample, by_group
from megatron_rl.util.text import excerpt
from megatron_rl.util.user_code import load_function

ADVANTAGE_FLAG = "--custom-advantage-function-path"
Groups = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Experience:
    sample: Sample
    advantage: float


def rewards_vary(group: Sequence[Sample]) -> bool:
    return len({sample.reward for sample in group} - {None}) > 1


def centred(rewards: Sequence[float]) -> list[float]:
    """Dr. GRPO's. Equal rewards are tested as such, since their float mean need not equal them."""
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def standardised(rewards: Sequence[float]) -> list[float]:
    """GRPO's."""
    scale = _scale(rewards)
    return [value / scale for value in centred(rewards)]


def left_out(rewards: Sequence[float]) -> list[float]:
    """RLOO's: the reward, less the mean of the others."""
    count = len(rewards)
    return [value * count / max(count - 1, 1) for value in centred(rewards)]


def standardised_over_batch(groups: Groups) -> Groups:
    """REINFORCE++'s with a baseline. Centred groups leave the batch no mean to subtract."""
    groups = _each(centred, groups)
    scale = _scale([value for group in groups for value in group])
    return [[value / scale for value in group] for group in groups]


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's: 0 up to the buffer, and -1 at the limit."""
    return -min(max(length - (limit - buffer), 0) / buffer, 1)


def _scale(values: Sequence[float]) -> float:
    return (statistics.stdev(values) if len(values) > 1 else 0) + 1e-6


def _each(estimate: Callable[[Sequence[float]], list[float]], groups: Groups) -> Groups:
    return [estimate(group) for group in groups]


ESTIMATORS: dict[str, Callable[[Groups], Groups]] = {
    **dict.fromkeys(["grpo", "gspo", "cispo"], partial(_each, standardised)),
    "dr_grpo": partial(_each, centred),
    "rloo": partial(_each, left_out),
    "reinforce_plus_plus_baseline": standardised_over_batch,
}


def build_experiences(
    samples: Sequence[Sample], config: Config
) -> tuple[list[Experience], dict[str, float]]:
    """A sample without a reward is counted, and takes no part in its group or in training."""
    scored = [_penalised(sample, config) for sample in samples if sample.reward is not None]
    groups, loss = by_group(scored), config.loss
    constant_groups = sum(not rewards_vary(group) for group in groups)
    if loss.grpo_filter_groups_with_same_reward:
        groups = list(filter(rewards_vary, groups))
    if path := loss.custom_advantage_function_path:
        advantages = _users_advantages(path, groups)
    else:
        rewards = [[sample.reward or 0.0 for sample in group] for group in groups]
        advantages = ESTIMATORS[loss.advantage_estimator](rewards)
    experiences = [
        Experience(*pair)
        for group, values in zip(groups, advantages, strict=True)
        for pair in zip(group, values, strict=True)
    ]
    return experiences, {
        "experience_pipeline/experience_count": len(experiences),
        "experience_pipeline/filtered_count": len(scored) - len(experiences),
        "experience_pipeline/zero_variance_groups": constant_groups,
        "experience_pipeline/reward_failures": len(samples) - len(scored),
    }


def _penalised(sample: Sample, config: Config) -> Sample:
    if not (buffer := config.loss.overlong_buffer_len):
        return sample
    limit = config.sampling.rollout_max_response_len
    penalty = overlong_penalty(len(sample.response_tokens), limit, buffer)
    return replace(
        sample, reward=(sample.reward or 0.0) + config.loss.overlong_penalty_factor * penalty
    )


def _users_advantages(path: str, groups: list[list[Sample]]) -> Groups:
    result = load_function(path, ADVANTAGE_FLAG)([list(group) for group in groups])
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
