"""The `rollout/` metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from megatron_rl.samples import Sample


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


def rollout_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    lengths = [len(sample.response_tokens) for sample in samples]
    metrics = {
        "reward/mean": fmean(rewards),
        "reward/min": min(rewards),
        "reward/max": max(rewards),
        "response_length/mean": fmean(lengths),
        "truncated_ratio": fmean(sample.finish_reason == "length" for sample in samples),
    }
    return {f"rollout/{name}": value for name, value in metrics.items()}
