"""Keyed Gumbel-max over one shard of the vocabulary."""

import torch
from torch import Tensor

from megatron_rl.ops.selector import kernels_for

# The columns of a draw. Logits are scaled by the temperature; an id is exact in fp32 below 2**24.
SCORE, TOKEN, LOGIT, LOG_NORMALISER = range(4)


def gumbel_draw(
    logits: Tensor, keys: Tensor, cutoffs: Tensor, first_id: int, temperature: float
) -> Tensor:
    """Each row's best candidate, as fp32 [rows, 4].

    `logits` is [rows, width] for the ids from `first_id` on, and `keys` is int32 [rows, 2]. A
    logit below its row's cutoff cannot win, but counts in the normaliser. Temperature 0 takes
    the largest logit, unscaled.
    """
    rows, width = logits.shape
    if width == 0:
        return logits.new_full((rows, 4), -torch.inf, dtype=torch.float32)
    kernels = kernels_for("gumbel_draw", logits)
    if kernels is None or logits.stride(1) != 1:
        return gumbel_draw_reference(logits, keys, cutoffs, first_id, temperature)
    keys, cutoffs = keys.int().contiguous(), cutoffs.float().contiguous()
    return kernels.gumbel_draw(logits, keys, cutoffs, first_id, temperature)


def gumbel_draw_reference(
    logits: Tensor, keys: Tensor, cutoffs: Tensor, first_id: int, temperature: float
) -> Tensor:
    scaled = logits.float() * (1 / (temperature or 1))
    scores = scaled.masked_fill(logits < cutoffs[:, None], -torch.inf)
    if temperature > 0:
        last_id = first_id + logits.shape[1]
        ids = torch.arange(first_id, last_id, dtype=torch.int32, device=logits.device)
        # fp32 is finest near 0, so small uniforms make the large noise that rare tokens need.
        scores -= _uniform(ids, keys).neg_().log1p_().neg_().log_()
    score, best = scores.max(dim=1)
    logit = scaled.gather(1, best[:, None])[:, 0]
    return torch.stack([score, (best + first_id).float(), logit, scaled.logsumexp(dim=1)], dim=1)


def _uniform(ids: Tensor, keys: Tensor) -> Tensor:
    bits = _scramble(_scramble(ids ^ keys[:, :1]) + keys[:, 1:])
    return _shift_right(bits, 1).float().add_(0.5).mul_(2**-31).clamp_(max=1 - 2**-24)


def _scramble(h: Tensor) -> Tensor:
    """Wellons' lowbias32 hash, in int32 arithmetic that wraps."""
    h = (h ^ _shift_right(h, 16)) * 0x7FEB352D
    h = (h ^ _shift_right(h, 15)) * (0x846CA68B - 2**32)
    return h ^ _shift_right(h, 16)


def _shift_right(h: Tensor, bits: int) -> Tensor:
    return (h >> bits) & ((1 << (32 - bits)) - 1)
