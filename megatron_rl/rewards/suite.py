"""A run's reward functions, with their names and weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_rl.config import RewardConfig
from megatron_rl.data.rows import column_name
from megatron_rl.errors import InputError
from megatron_rl.rewards.graders import GRADERS
from megatron_rl.rewards.workers import Outcome, WorkerPool
from megatron_rl.samples import Sample
from megatron_rl.text import excerpt

_MATH = "megatron_rl.rewards.math_answer.math"


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    run: Callable[[Sequence[Sequence[Sample]]], list[Outcome]]  # Takes groups.
    dialect: str | None = None
    columns: Sequence[str] = ()


class RewardSuite:
    def __init__(self, config: RewardConfig, settings: Mapping[str, Any]) -> None:
        self.rewards: list[Reward] = []
        self._grader = GRADERS.get(config.rm_type or "")
        self._needs_label = config.rm_type is not None
        weights = iter(config.rm_weights or [1.0] * (1 + len(config.custom_rm_path)))
        if self._grader:
            self.rewards.append(Reward(self._grader.name, next(weights), self._grade))
        elif config.rm_type == "math":
            self.rewards.append(Reward("math", next(weights), WorkerPool(_MATH, None, config, {})))
        for path in config.custom_rm_path:
            pool = WorkerPool(path, config.rm_dialect, config, settings)
            name = re.split("[:.]", path)[-1]
            if any(reward.name == name for reward in self.rewards):
                name += f"_{len(self.rewards) + 1}"
            self.rewards.append(Reward(name, next(weights), pool, pool.dialect, pool.columns))
            self._needs_label |= pool.dialect == "verl"

    @property
    def description(self) -> str:
        return " + ".join(
            (f"{r.weight:g} x " if r.weight != 1 else "")
            + r.name
            + (f" ({r.dialect} dialect)" if r.dialect else "")
            for r in self.rewards
        )

    def check_label(self, label: Any) -> None:
        if label in (None, "") and self._needs_label:
            raise InputError("the reward needs a label, and this row has none; see --label-key")
        if self._grader:
            self._grader.read_label(label)

    def check_columns(self, columns: set[str]) -> None:
        present = set(map(column_name, columns))
        for reward in self.rewards:
            for column in reward.columns:
                if column_name(column) not in present:
                    raise InputError(
                        f"the reward {reward.name} needs the column {column!r}, which is not "
                        f"among {excerpt(sorted(columns), 200)}"
                    )

    def _grade(self, groups: Sequence[Sequence[Sample]]) -> list[Outcome]:
        assert self._grader
        return [self._grader(sample) for group in groups for sample in group]
