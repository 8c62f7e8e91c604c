"""DAPO's dynamic sampling: a step keeps drawing prompts until its groups all have a signal."""

from collections.abc import Sequence

from megatron_rl.algorithms.advantages import rewards_vary

Rewards = Sequence[Sequence[float | None]]  # By group.


def is_filled(groups: Rewards, wanted: int) -> bool:
    return sum(map(rewards_vary, groups)) >= wanted


def best_groups(groups: Rewards, wanted: int) -> list[int]:
    """Returns the first whose rewards vary. Others make up a shortfall, to keep the step's size."""
    ranked = sorted(range(len(groups)), key=lambda number: not rewards_vary(groups[number]))
    return sorted(ranked[:wanted])
