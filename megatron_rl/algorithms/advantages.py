"""From rewards to advantages."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_rl.samples import Sample, by_group


@dataclass(frozen=True)
class Experience:
    sample: Sample
    advantage: float


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """GRPO's. Equal rewards are tested as such, since their float mean need not equal them."""
    if len(set(rewards)) <= 1:
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + 1e-6) for reward in rewards]


def build_experiences(
    samples: Sequence[Sample], *, drop_constant_groups: bool
) -> tuple[list[Experience], dict[str, float]]:
    """A sample without a reward is counted, and takes no part in its group or in training."""
    experiences: list[Experience] = []
    scored = [sample for sample in samples if sample.reward is not None]
    constant_groups = 0
    for group in by_group(scored):
        advantages = group_advantages([sample.reward or 0.0 for sample in group])
        constant_groups += not any(advantages)
        if any(advantages) or not drop_constant_groups:
            experiences += map(Experience, group, advantages)
    return experiences, {
        "experience_pipeline/experience_count": len(experiences),
        "experience_pipeline/filtered_count": len(scored) - len(experiences),
        "experience_pipeline/zero_variance_groups": constant_groups,
        "experience_pipeline/reward_failures": len(samples) - len(scored),
    }
