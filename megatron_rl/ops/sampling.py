"""The ops of sampling: the cutoff of top-k and top-p, what that keeps, and keyed Gumbel-max."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_rl.ops.log_probs import summarise_logits
from megatron_rl.ops.selector import kernels_for

# The columns of a draw. Logits are scaled by the temperature; an id is exact in fp32 below 2**24.
SCORE, TOKEN, LOGIT, LOG_NORMALISER = range(4)


def sampling_floor(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Returns fp32 [rows]. At least one of the two filters must be on."""
    kernels = kernels_for("sampling_floor", logits)
    if kernels is None or logits.stride(1) != 1:
        return sampling_floor_reference(logits, temperature, top_k, top_p)
    return kernels.sampling_floor(logits, temperature, top_k, top_p)


def sampling_floor_reference(
    logits: Tensor, temperature: float, top_k: int, top_p: float
) -> Tensor:
    ranked = largest(logits, top_k).float().sort(dim=1, descending=True).values
    if not 0 < top_p < 1:
        return ranked[:, -1]
    # Summed as integers, since torch documents no deterministic `cumsum` of floats on a GPU.
    mass = ((ranked / temperature).softmax(dim=1) * 2.0**60).long().cumsum(dim=1) * 2.0**-60
    last = (mass < top_p).sum(dim=1, keepdim=True).clamp(max=ranked.shape[1] - 1)
    return ranked.gather(1, last)[:, 0]


def largest(logits: Tensor, top_k: int) -> Tensor:
    """Returns each row's `top_k` largest in falling order, or all logits if top-k is off."""
    return logits.topk(min(top_k, logits.shape[1]), dim=1).values if top_k > 0 else logits


def top_tokens(logits: Tensor, cutoffs: Tensor, count: int, temperature: float) -> Tensor:
    """Returns fp32 [rows, 2 + 2 count], about the tokens whose logits reach their row's cutoff.

    A row has the log of their mass, the largest logit below the cutoff, the columns of the `count`
    likeliest, and their logits, which are -inf where there are fewer.
    """
    if logits.shape[1] == 0:
        return logits.new_full((len(logits), 2 + 2 * count), -torch.inf, dtype=torch.float32)
    kernels = kernels_for("top_tokens", logits)
    if kernels is None or logits.stride(1) != 1:
        return top_tokens_reference(logits, cutoffs, count, temperature)
    return kernels.top_tokens(logits, cutoffs.float().contiguous(), count, temperature)


def top_tokens_reference(logits: Tensor, cutoffs: Tensor, count: int, temperature: float) -> Tensor:
    is_kept = logits >= cutoffs[:, None]
    dropped = logits.masked_fill(is_kept, -torch.inf).amax(dim=1)
    # Our kernel sums a row alike in any batch, and takes finite logits only.
    kept, no_targets = logits.where(is_kept, -1e30), torch.full_like(cutoffs, -1, dtype=torch.int64)
    log_mass = summarise_logits(kept, no_targets, 1 / temperature)[:, 0]
    values, columns = kept.topk(min(count, logits.shape[1]), dim=1)
    values, more = (
        values.where(is_kept.gather(1, columns), -torch.inf),
        (0, count - values.shape[1]),
    )
    parts = [log_mass, dropped, pad(columns, more), pad(values, more, value=-torch.inf)]
    return torch.column_stack([part.float() for part in parts])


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
