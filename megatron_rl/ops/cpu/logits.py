"""The work on rows of logits: the softmax of training, top-k and top-p, and keyed sampling."""

import torch
from torch import Tensor

from megatron_rl.ops.native import launch
from megatron_rl.ops.sampling import largest


def summarise_logits(logits: Tensor, columns: Tensor, scale: float) -> Tensor:
    out = logits.new_empty((len(logits), 3), dtype=torch.float32)
    launch("summarise_logits", logits, columns, out, *logits.shape, scale)
    return out


def differentiate_logits(logits: Tensor, columns: Tensor, terms: Tensor, scale: float) -> Tensor:
    launch("differentiate_logits", logits, columns, terms, *logits.shape, scale)
    return logits


def sampling_floor(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """It does not sort the vocabulary, which would take most of a step."""
    pool = largest(logits, top_k).float().contiguous()
    if not 0 < top_p < 1:
        return pool[:, -1]
    floors = pool.new_empty(len(pool))
    launch("nucleus_floor", pool, floors, *pool.shape, 1 / temperature, top_p)
    return floors


def top_tokens(logits: Tensor, cutoffs: Tensor, count: int, temperature: float) -> Tensor:
    out = logits.new_empty((len(logits), 2 + 2 * count), dtype=torch.float32)
    shape = (*logits.shape, logits.stride(0), count)
    launch("top_tokens", logits, cutoffs, out, *shape, 1 / temperature)
    return out


def gumbel_draw(
    logits: Tensor, keys: Tensor, cutoffs: Tensor, first_id: int, temperature: float
) -> Tensor:
    draws = torch.empty(len(logits), 4, dtype=torch.float32)
    shape = (*logits.shape, logits.stride(0), first_id)
    noise = (1 / (temperature or 1), temperature > 0)
    launch("gumbel_draw", logits, keys, cutoffs, draws, *shape, *noise)
    return draws
