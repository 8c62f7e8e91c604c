"""The `rollout/` metrics that the table gives."""

from statistics import fmean

from megatron_rl.batch.table import SampleTable


def rollout_metrics(table: SampleTable) -> dict[str, float]:
    rewards = [reward for reward in table.rewards() if reward is not None]
    metrics = {
        "reward/mean": fmean(rewards),
        "reward/min": min(rewards),
        "reward/max": max(rewards),
        "response_length/mean": fmean(table.response_length.tolist()),
        "truncated_ratio": fmean(table.is_truncated.tolist()),
    }
    return {f"rollout/{name}": value for name, value in metrics.items()}
