"""The `perf/` metrics."""

import torch

from megatron_rl.batch.table import SampleTable
from megatron_rl.runtime.device import current_device, peak_flops, take_peak_memory
from megatron_rl.runtime.ranks import Ranks


def step_performance(table: SampleTable, seconds: float, ranks: Ranks) -> dict[str, float]:
    """Collective. Every sample's prompt counts among the tokens, even where it is shared."""
    tokens = int((table.prompt_length + table.response_length).sum())
    peaks = ranks.gather(take_peak_memory(current_device()))
    return {
        "perf/tokens_per_gpu_per_second": tokens / seconds / ranks.size,
        "perf/peak_memory_gb": max(peaks) / 2**30,
    }


def training_performance(
    flops_a_rank: float | None, seconds: float, device: torch.device, dtype: torch.dtype
) -> dict[str, float]:
    peak = peak_flops(device, dtype)
    return {"perf/mfu": flops_a_rank / seconds / peak} if peak and flops_a_rank is not None else {}
