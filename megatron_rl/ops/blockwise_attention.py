"""Causal attention in plain torch, a block of queries at a time, with each softmax's total.

The two passes mirror FlashAttention's. `log_totals` is [heads, tokens], and `lengths` has each
run's counts of queries and keys. A run's last keys are its queries' own.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

BLOCK_SCORES = 2**24
_BLOCK_QUERIES = 256  # With more, most of a block's scores would lie outside a short window.

RunLengths = Sequence[tuple[int, int]]


def forward(
    query: Tensor, key: Tensor, value: Tensor, lengths: RunLengths, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """The result is not yet rounded to the inputs' dtype."""
    q, k, v = (_grouped(tensor, key.shape[1]) for tensor in (query, key, value))
    out, log_totals = q.new_empty((*q.shape[:3], v.shape[3])), q.new_empty(q.shape[:3])
    for rows, seen, scores in _scores(q, k, lengths, scale, window):
        log_totals[:, :, rows] = scores.logsumexp(dim=3)
        out[:, :, rows] = torch.einsum("hgqk,hkd->hgqd", scores.softmax(dim=3), v[:, 0, seen])
    return _ungrouped(out), log_totals.flatten(0, 1)


def backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_totals: Tensor,
    lengths: RunLengths,
    scale: float,
    window: int | None,
) -> tuple[Tensor, ...]:
    q, k, v, o, d_o = (_grouped(t, key.shape[1]) for t in (query, key, value, out, d_out))
    d_q, d_k, d_v = map(torch.zeros_like, (q, k, v))
    means, log_totals = (o * d_o).sum(dim=3, keepdim=True), log_totals.view(*q.shape[:3], 1)
    for rows, seen, scores in _scores(q, k, lengths, scale, window):
        weights = scores.sub_(log_totals[:, :, rows]).exp_()
        d_weights = torch.einsum("hgqd,hkd->hgqk", d_o[:, :, rows], v[:, 0, seen])
        d_scores = d_weights.sub_(means[:, :, rows]).mul_(weights).mul_(scale)
        d_q[:, :, rows] = torch.einsum("hgqk,hkd->hgqd", d_scores, k[:, 0, seen])
        d_k[:, 0, seen] += torch.einsum("hgqk,hgqd->hkd", d_scores, q[:, :, rows])
        d_v[:, 0, seen] += torch.einsum("hgqk,hgqd->hkd", weights, d_o[:, :, rows])
    return tuple(_ungrouped(grad).to(query.dtype) for grad in (d_q, d_k, d_v))


def add_sinks(out: Tensor, log_totals: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """A sink only adds to the softmax's total, so it shrinks a finished result."""
    if sinks is None:
        return out, log_totals
    with_sinks = torch.logaddexp(log_totals, sinks[:, None].to(log_totals.dtype))
    return out * (log_totals - with_sinks).exp().t()[:, :, None], with_sinks


def _scores(
    q: Tensor, k: Tensor, lengths: RunLengths, scale: float, window: int | None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each block: its queries, the keys that they may see, and their masked scores."""
    first_query = first_key = 0
    for queries, keys in lengths:
        reach = min(window or keys, keys)
        step = max(1, min(_BLOCK_QUERIES, BLOCK_SCORES // (q.shape[0] * q.shape[1] * reach)))
        for start in range(0, queries, step):
            count, own = min(step, queries - start), keys - queries + start
            oldest = max(0, own - reach + 1)
            rows = slice(first_query + start, first_query + start + count)
            seen = slice(first_key + oldest, first_key + own + count)
            scores = torch.einsum("hgqd,hkd->hgqk", q[:, :, rows] * scale, k[:, 0, seen])
            visible = q.new_ones(scores.shape[2:], dtype=torch.bool)
            visible.tril_(own - oldest).triu_(own - oldest - reach + 1)
            yield rows, seen, scores.masked_fill_(~visible, -torch.inf)
        first_query, first_key = first_query + queries, first_key + keys


def _grouped(tensor: Tensor, kv_heads: int) -> Tensor:
    """Returns [KV heads, the heads of each, tokens, dim], in at least fp32."""
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return wide.transpose(0, 1).unflatten(0, (kv_heads, -1))


def _ungrouped(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1).transpose(0, 1).contiguous()
