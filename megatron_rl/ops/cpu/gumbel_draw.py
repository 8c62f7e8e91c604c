"""Keyed Gumbel-max over one shard of the vocabulary."""

import torch
from torch import Tensor

from megatron_rl.ops.native import launch


def gumbel_draw(
    logits: Tensor, keys: Tensor, cutoffs: Tensor, first_id: int, temperature: float
) -> Tensor:
    draws = torch.empty(len(logits), 4, dtype=torch.float32)
    shape = (*logits.shape, logits.stride(0), first_id)
    noise = (1 / (temperature or 1), temperature > 0)
    launch("gumbel_draw", logits, keys, cutoffs, draws, *shape, *noise)
    return draws
