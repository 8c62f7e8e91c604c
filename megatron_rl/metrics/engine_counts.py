"""What an engine counts during a rollout."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class EngineCounts:
    peak_running: int = 0
    preemptions: int = 0
    prefill_tokens: int = 0

    @classmethod
    def combined(cls, parts: Sequence["EngineCounts"]) -> "EngineCounts":
        return cls(
            peak_running=max(part.peak_running for part in parts),
            preemptions=sum(part.preemptions for part in parts),
            prefill_tokens=sum(part.prefill_tokens for part in parts),
        )
