"""The `rollout/` metrics."""

from collections.abc import Sequence
from statistics import fmean

from megatron_rl.samples import Sample


def rollout_metrics(samples: Sequence[Sample], seconds: float) -> dict[str, float]:
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    lengths = [len(sample.response_tokens) for sample in samples]
    metrics = {
        "reward/mean": fmean(rewards),
        "reward/min": min(rewards),
        "reward/max": max(rewards),
        "response_length/mean": fmean(lengths),
        "truncated_ratio": fmean(sample.finish_reason == "length" for sample in samples),
        "model_version": min(sample.policy_version or 0 for sample in samples),
        "tokens_per_second": sum(lengths) / seconds,
    }
    return {f"rollout/{name}": value for name, value in metrics.items()}
