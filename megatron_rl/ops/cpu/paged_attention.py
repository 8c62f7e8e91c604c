"""Attention over KV pages, read in place. It gives a token the same bits as training does."""

import torch
from torch import Tensor

from megatron_rl.ops import paged_attention as reference
from megatron_rl.ops.native import launch
from megatron_rl.ops.pages import LayerPages, Spans

PAGE_SIZE = 16  # kLanes in csrc/tiles.h


def allocate(
    pages: int, kv_heads: int, dim: int, dtype: torch.dtype, device: torch.device, latent: int = 0
) -> tuple[Tensor, Tensor]:
    """A page's keys lie dimension by dimension, so that its tokens fill a vector's lanes."""
    keys = torch.zeros(pages, kv_heads, dim, PAGE_SIZE, dtype=dtype, device=device)
    values = torch.zeros(pages, kv_heads, PAGE_SIZE, dim, dtype=dtype, device=device)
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
    if window is not None or sinks is not None:
        return reference.prefill(query, key, value, pages, spans, scale, window, sinks)
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    (_, heads, dim), kv_heads = query.shape, key.shape[1]
    out = torch.empty_like(query)
    tables = (pages.addresses, spans.table, spans.rows, len(spans.rows), spans.table.shape[1])
    sizes = (kv_heads, heads // kv_heads, dim)
    launch("paged_attention", query, key, value, out, *tables, *sizes, scale)
    return out


def decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pages: LayerPages,
    spans: Spans,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    if window is not None or sinks is not None:
        return reference.decode(query, key, value, pages, spans, scale, window, sinks)
    return prefill(query, key, value, pages, spans, scale)
