"""Attention over KV pages, read in place.

It gives a token the same bits as training does, except with latents, which training expands.
"""

import torch
from torch import Tensor

from megatron_rl.ops.attention_checks import check_paged_variant
from megatron_rl.ops.native import launch
from megatron_rl.ops.pages import LayerPages, Spans

PAGE_SIZE = 16  # kLanes in csrc/tiles.h
DECODES_AS_IT_PREFILLS = True


def allocate(
    pages: int, kv_heads: int, dim: int, dtype: torch.dtype, device: torch.device, latent: int = 0
) -> tuple[Tensor, Tensor]:
    """A page's keys lie dimension by dimension, so that its tokens fill a vector's lanes.

    Latents serve as values too, so they lie token by token.
    """
    if latent:
        keys = torch.empty(pages, PAGE_SIZE, kv_heads, dim, dtype=dtype, device=device)
        return keys, keys[..., :latent]
    keys = torch.empty(pages, kv_heads, dim, PAGE_SIZE, dtype=dtype, device=device)
    values = torch.empty(pages, kv_heads, PAGE_SIZE, dim, dtype=dtype, device=device)
    return keys.permute(0, 3, 1, 2), values.permute(0, 2, 1, 3)


def prefill(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pages: LayerPages,
    spans: Spans,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    check_paged_variant(query, value, window, sinks)
    query, key = query.contiguous(), key.contiguous()
    (tokens, heads, dim), (_, kv_heads, value_dim) = query.shape, value.shape
    out = query.new_empty((tokens, heads, value_dim))
    tables = (pages.addresses, spans.table, spans.rows, len(spans.rows), spans.table.shape[1])
    if value_dim < dim:
        launch("latent_attention", query, key, out, *tables, heads, dim, value_dim, scale)
        return out
    sinks = None if sinks is None else sinks.to(query.dtype).contiguous()
    sizes = (kv_heads, heads // kv_heads, dim, window or 0)
    launch("paged_attention", query, key, value.contiguous(), out, sinks, *tables, *sizes, scale)
    return out


decode = prefill
