"""DAPO's dynamic sampling: a step keeps drawing prompts until its groups all have a signal."""

from collections.abc import Sequence

from megatron_rl.algorithms.advantages import rewards_vary
from megatron_rl.samples import Sample, by_group


def is_filled(samples: Sequence[Sample], groups_wanted: int) -> bool:
    return sum(map(rewards_vary, by_group(samples))) >= groups_wanted


def keep_best_groups(samples: Sequence[Sample], groups_wanted: int) -> list[Sample]:
    """The first whose rewards vary. Others make up any shortfall, so a step's size is fixed."""
    ranked = sorted(by_group(samples), key=lambda group: not rewards_vary(group))
    kept = {group[0].group_index for group in ranked[:groups_wanted]}
    return [sample for sample in samples if sample.group_index in kept]
