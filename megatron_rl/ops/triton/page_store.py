"""Writes a batch's new keys and values into their pages."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.ops.pages import LayerPages, Spans
from megatron_rl.ops.triton.arithmetic import ceil_div, power_of_two
from megatron_rl.ops.triton.launch import launch
from megatron_rl.ops.triton.page_softmax import PAGE, find_cache
from megatron_rl.ops.triton.span_lookup import (
    CACHED,
    COUNT,
    FIRST,
    SHARED,
    SLOT,
    SPAN_COLUMNS,
    count_tiles,
    find_tile,
)

_ELEMENTS_A_PROGRAM = 2048


def store(key: Tensor, value: Tensor, pages: LayerPages, spans: Spans, decoding: bool) -> None:
    """`key` and `value` are [tokens, KV heads, dim], with a last stride of 1.

    A value that is narrower than its key is that key's latent, and is not stored again.
    """
    tokens, kv_heads, dim = key.shape
    span_count, padded_dim = len(spans.rows), power_of_two(dim)
    tile = min(256, _ELEMENTS_A_PROGRAM // padded_dim)
    items = tokens * kv_heads
    launch(
        _store,
        (ceil_div(items, tile) if decoding else count_tiles(items, span_count, tile),),
        *(key, *key.stride()[:2], value, *value.stride()[:2], pages.addresses),
        *(spans.table, spans.table.shape[1], spans.rows, span_count),
        KV_HEADS=kv_heads,
        DIM=dim,
        PADDED_DIM=padded_dim,
        TILE=tile,
        DECODING=decoding,
        HAS_VALUES=value.shape[2] == dim,
    )


@triton.jit(
    do_not_specialize=["table_width", "span_count"], do_not_specialize_on_alignment=["spans"]
)
def _store(
    key: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    addresses: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
    DECODING: tl.constexpr,
    HAS_VALUES: tl.constexpr,
) -> None:
    """A program copies a tile of items, each of which is one KV head of one token."""
    if DECODING:
        items = tl.program_id(0) * TILE + tl.arange(0, TILE)
        tokens = items // KV_HEADS
        exists = tokens < span_count
        span = spans + tl.minimum(tokens, span_count - 1) * SPAN_COLUMNS
        places = tl.load(span + CACHED)
    else:
        span, first_item = find_tile(spans, span_count, tl.program_id(0), KV_HEADS, TILE)
        items = first_item + tl.arange(0, TILE)
        exists = items // KV_HEADS < tl.load(span + COUNT)
        tokens = tl.load(span + FIRST) + items // KV_HEADS
        places = tl.load(span + CACHED) + items // KV_HEADS
    page_list = table + tl.load(span + SLOT).to(tl.int64) * table_width
    entries = (tl.load(span + SHARED) + PAGE - 1) // PAGE + places // PAGE
    page = tl.load(page_list + entries, exists, other=0).to(tl.int64)

    heads, rows = (items % KV_HEADS).to(tl.int64)[:, None], tokens.to(tl.int64)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    mask = exists[:, None] & (dims < DIM)
    new_keys = tl.load(key + rows * key_token_stride + heads * key_head_stride + dims, mask)
    if HAS_VALUES:
        sources = value + rows * value_token_stride + heads * value_head_stride + dims
        new_values = tl.load(sources, mask)
    targets = ((page[:, None] * KV_HEADS + heads) * PAGE + places[:, None] % PAGE) * DIM + dims
    keys, values = find_cache(addresses, key)
    tl.store(keys + targets, new_keys, mask)
    if HAS_VALUES:
        tl.store(values + targets, new_values, mask)
