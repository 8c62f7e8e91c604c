"""The work that every contender does."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    model: str
    gsm8k: Path
    steps: int
    prompts_per_step: int = 4
    group_size: int = 8
    max_new_tokens: int = 64
    lr: float = 1e-6

    @property
    def samples_per_step(self) -> int:
        return self.prompts_per_step * self.group_size

    def conversations(self) -> list[list[dict[str, str]]]:
        """The first problems, in order."""
        with self.gsm8k.open(encoding="utf-8") as file:
            rows = map(json.loads, islice(file, self.steps * self.prompts_per_step))
            return [[{"role": "user", "content": row["question"]}] for row in rows]


@dataclass(frozen=True)
class Timing:
    """One step. A contender leaves out what it does not do, or does not time apart."""

    step_seconds: float | None = None
    tokens_per_second: float | None = None


def reward(place_in_group: int) -> float:
    """Varies within every group, so that no sample can be skipped for lack of an advantage."""
    return float(place_in_group % 2)


def synchronised_time() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def spread(values: Sequence[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
