"""Attention over a paged KV cache, for decoding and for prefill.

Queries and results are [tokens, heads, dim], and new keys and values [tokens, KV heads, dim]. Both
functions store the whole batch's keys and values first, and then read only the pages.

A value that is narrower than its key is that key's latent, and the results are as narrow.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.ops.pages import LayerPages, Spans
from megatron_rl.ops.triton.arithmetic import ceil_div, power_of_two
from megatron_rl.ops.triton.decode_attention import attend_to_splits, merge_splits
from megatron_rl.ops.triton.launch import has_warp_groups, launch
from megatron_rl.ops.triton.pages import (
    CACHED,
    COUNT,
    FIRST,
    LOG2_E,
    PAGE,
    SHARED,
    SLOT,
    SPAN_COLUMNS,
    count_tiles,
    find_cache,
    find_tile,
)
from megatron_rl.ops.triton.prefill_attention import attend_to_spans

PAGE_SIZE: int = PAGE.value
DECODES_AS_IT_PREFILLS = False

_PROGRAMS_TO_FILL_A_GPU = 1024  # About four waves of two programs on each of an H100's 132 SMs.
_SPLIT = 512
# Left alone, the assembler makes some kernels spill to reach a round number of registers.
_MOST_REGISTERS = 255

_ELEMENTS_A_PROGRAM = 2048


class _AttentionTile(NamedTuple):
    """The queries and places that a program takes at a time, and its warps."""

    queries: int
    step: int
    warps: int


# With latents of 512 + 64 in bf16, this fits in the 99 KB of shared memory that every GPU has.
_LATENT_TILE = _AttentionTile(32, 16, 8)


def allocate(
    pages: int, kv_heads: int, dim: int, dtype: torch.dtype, device: torch.device, latent: int = 0
) -> tuple[Tensor, Tensor]:
    """Returns uninitialised keys and values, indexed [page, place, KV head, dim].

    In memory the KV head comes before the place, so that a program reads one unbroken block.
    With `latent`, there is one KV head and the values are a view of the keys.
    """
    if latent:
        keys = torch.empty(pages, PAGE_SIZE, 1, dim, dtype=dtype, device=device)
        return keys, keys[..., :latent]
    keys, values = torch.empty(2, pages, kv_heads, PAGE_SIZE, dim, dtype=dtype, device=device)
    return keys.transpose(1, 2), values.transpose(1, 2)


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
    """Attends with one new token a span. A row's bits do not depend on the rest of its batch."""
    query, key, value = map(_with_unit_stride, (query, key, value))
    store(key, value, pages, spans, decoding=True)

    (rows, heads, _), (_, kv_heads, dim) = query.shape, value.shape
    rope, padded_dim = key.shape[2] - dim, max(16, power_of_two(dim))
    group, split, table_width = heads // kv_heads, _SPLIT, spans.table.shape[1]
    if rope:
        tile = _LATENT_TILE
        group = next(size for size in range(tile.queries, 0, -1) if heads % size == 0)
        # With many heads, a short split's means would take more bytes than its latents.
        split *= ceil_div(heads, 32)
    else:
        tile = _decode_tile(padded_dim, query.dtype, window is not None)
    part_splits = ceil_div(table_width * PAGE_SIZE, split)
    if window is not None:
        part_splits = min(part_splits, ceil_div(window, split) + 1)
    most_splits = part_splits + 1  # The prefix and the own tokens may each end in a short split.
    means = query.new_empty((rows, heads, most_splits, dim), dtype=torch.float32)
    log_masses = query.new_empty((rows, heads, most_splits), dtype=torch.float32)
    # Even a full batch gets two lanes, so that one long row does not finish far behind the rest.
    lanes = min(part_splits, max(2, _PROGRAMS_TO_FILL_A_GPU // max(1, rows * heads // group)))
    launch(
        attend_to_splits,
        (heads // group, rows, lanes),
        *(query, *query.stride()[:2], pages.addresses, spans.table, table_width, spans.rows, rows),
        *(scale * LOG2_E.value, means, log_masses, most_splits),
        WINDOW=window,
        SPLIT=split,
        HEADS=heads,
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        PADDED_DIM=padded_dim,
        ROPE=rope,
        SHARED_QUERIES=max(tile.queries, power_of_two(group)),
        OWN_QUERIES=max(16, power_of_two(group)),
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=3,
        maxnreg=_MOST_REGISTERS if rope or (window and padded_dim > 128) else None,
    )

    out, pairs = query.new_empty((rows, heads, dim)), 512 // padded_dim
    launch(
        merge_splits,
        (ceil_div(rows * heads, pairs),),
        *(means, log_masses, most_splits, spans.rows, rows, _checked(sinks, heads), out),
        WINDOW=window,
        SPLIT=split,
        HEADS=heads,
        DIM=dim,
        PADDED_DIM=padded_dim,
        PAIRS=pairs,
    )
    return out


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
    """Attends causally with any number of new tokens a span."""
    query, key, value = map(_with_unit_stride, (query, key, value))
    store(key, value, pages, spans, decoding=False)

    (tokens, heads, _), (_, kv_heads, dim), span_count = query.shape, value.shape, len(spans.rows)
    group, rope, padded_dim = heads // kv_heads, key.shape[2] - dim, max(16, power_of_two(dim))
    tile = _LATENT_TILE if rope else _prefill_tile(padded_dim, query.dtype)
    out = query.new_empty((tokens, heads, dim))
    launch(
        attend_to_spans,
        (count_tiles(tokens * group, span_count, tile.queries) * kv_heads,),
        *(query, *query.stride()[:2], pages.addresses, spans.table, spans.table.shape[1]),
        *(spans.rows, span_count, scale * LOG2_E.value, _checked(sinks, heads), out),
        WINDOW=window,
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        PADDED_DIM=padded_dim,
        ROPE=rope,
        QUERIES=tile.queries,
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=3,
        maxnreg=None if sinks is None else _MOST_REGISTERS,
    )
    return out


def _decode_tile(padded_dim: int, dtype: torch.dtype, has_window: bool) -> _AttentionTile:
    """Its queries are those of the siblings that read a prefix together."""
    size = _register_cost(padded_dim, dtype)
    side = 64 if size <= 128 else 32 if size <= 256 else 16
    # A window's bounds need registers too.
    return _AttentionTile(max(16, side // 2) if has_window and size > 64 else side, side, 4)


def _prefill_tile(padded_dim: int, dtype: torch.dtype) -> _AttentionTile:
    """Returns the most that eight warps can take at a time without spilling."""
    size = _register_cost(padded_dim, dtype)
    if size <= 128:
        return _AttentionTile(128, 64 if size <= 64 or has_warp_groups() else 32, 8)
    if size <= 256:
        is_roomy = has_warp_groups() and dtype != torch.float32
        return _AttentionTile(128, 32, 8) if is_roomy else _AttentionTile(64, 16, 8)
    return _AttentionTile(32, 16, 8)


def _register_cost(padded_dim: int, dtype: torch.dtype) -> int:
    # Without tensor cores, a product in fp32 keeps far more in registers.
    return padded_dim * (4 if dtype == torch.float32 else 1)


def _checked(sinks: Tensor | None, heads: int) -> Tensor | None:
    if sinks is not None and sinks.shape != (heads,):
        raise InputError(f"{heads} heads need one sink each, not the shape {tuple(sinks.shape)}")
    return None if sinks is None else sinks.contiguous()


def _with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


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
