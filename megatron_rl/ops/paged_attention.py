"""Attention of new tokens over the pages of a KV cache: the interface, and its torch reference."""

import sys
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megatron_rl.ops.pages import CACHED, SHARED, SLOT, LayerPages, Spans
from megatron_rl.ops.selector import implementation, module_of

PAGE_SIZE = 16
GATHER_BYTES = 2**30


class PagedAttention(Protocol):
    """An implementation, which owns the size of a page and its layout.

    `prefill` and `decode` store all the batch's keys and values [tokens, KV heads, dim], and then
    attend with its queries [tokens, heads, dim]. `decode` takes one token a span, and reads
    nothing back from the device.
    """

    PAGE_SIZE: int

    def allocate(
        self, pages: int, kv_heads: int, dim: int, dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, Tensor]: ...

    def prefill(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pages: LayerPages,
        spans: Spans,
        scale: float,
    ) -> Tensor: ...

    def decode(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pages: LayerPages,
        spans: Spans,
        scale: float,
    ) -> Tensor: ...


REFERENCE: Any = sys.modules[__name__]


def paged_attention_for(device: torch.device, dtype: torch.dtype, head_size: int) -> PagedAttention:
    chosen = implementation("paged_attention", device, dtype, head_size)
    return module_of("paged_attention", chosen) or REFERENCE


def allocate(
    pages: int, kv_heads: int, dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Zeros, since a masked place still takes part in a product and must not hold a NaN."""
    keys, values = torch.zeros(2, pages, PAGE_SIZE, kv_heads, dim, dtype=dtype, device=device)
    return keys, values


def prefill(
    query: Tensor, key: Tensor, value: Tensor, pages: LayerPages, spans: Spans, scale: float
) -> Tensor:
    parts = []
    for slot, shared, cached, first, count, _ in spans.rows.tolist():
        own = _own_start(shared) + torch.arange(cached + count)
        places = torch.cat([torch.arange(shared), own]).to(query.device)
        seen = spans.table[slot, places // PAGE_SIZE], places % PAGE_SIZE
        new, tokens = (seen[0][-count:], seen[1][-count:]), slice(first, first + count)
        pages.keys[new], pages.values[new] = key[tokens], value[tokens]
        parts.append((query[tokens], seen))
    return torch.cat([_attend_causally(q, pages.keys[i], pages.values[i], scale) for q, i in parts])


def decode(
    query: Tensor, key: Tensor, value: Tensor, pages: LayerPages, spans: Spans, scale: float
) -> Tensor:
    table, shared = spans.table[spans.rows[:, SLOT]], spans.rows[:, SHARED, None]
    newest = (_own_start(shared) + spans.rows[:, CACHED, None]).long()
    new = table.gather(1, newest // PAGE_SIZE)[:, 0], newest[:, 0] % PAGE_SIZE
    pages.keys[new], pages.values[new] = key, value
    places = torch.arange(table.shape[1] * PAGE_SIZE, device=query.device)
    visible = (places < shared) | ((places >= _own_start(shared)) & (places <= newest))
    table = table * visible[:, ::PAGE_SIZE]  # A stale entry may lie outside this cache.

    # Every row's pages are gathered at the table's width, so a few rows go at a time.
    step = max(1, GATHER_BYTES // (2 * table.shape[1] * pages.keys[0].nbytes))
    parts = zip(query.split(step), table.split(step), visible.split(step), strict=True)
    return torch.cat([_attend_to_copies(pages, *part, scale) for part in parts])


def _own_start(shared: Any) -> Any:
    return (shared + PAGE_SIZE - 1) // PAGE_SIZE * PAGE_SIZE


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    visible = query.new_ones((len(query), len(key)), dtype=torch.bool).tril(len(key) - len(query))
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    out = scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def _attend_to_copies(
    pages: LayerPages, query: Tensor, table: Tensor, visible: Tensor, scale: float
) -> Tensor:
    rows, _, dim = query.shape
    key, value = (t[table].flatten(1, 2).transpose(1, 2) for t in (pages.keys, pages.values))
    # The heads that share a KV head go in as its queries, so no KV is repeated.
    grouped = query.reshape(rows, key.shape[1], -1, dim)
    out = scaled_dot_product_attention(grouped, key, value, visible[:, None, None], scale=scale)
    return out.reshape(query.shape)
