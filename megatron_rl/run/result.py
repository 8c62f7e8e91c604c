"""What `megatron_rl.train` returns."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """It is the same on every rank. A path is None where the run wrote no such thing."""

    step: int  # The last one that is done.
    metrics: list[dict[str, float]] = field(repr=False)  # The rows of metrics.jsonl.
    warnings: list[str]
    save: Path | None
    checkpoint: Path | None  # The latest.
    save_hf: Path | None
    save_lora: Path | None
