"""The `rollout/` metrics."""

from collections.abc import Sequence
from statistics import fmean

from megatron_rl.samples import Sample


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
