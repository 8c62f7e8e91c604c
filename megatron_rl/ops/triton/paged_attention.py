"""Attention over a paged KV cache, for decoding and for prefill.

Queries and results are [tokens, heads, dim], and new keys and values [tokens, KV heads, dim]. Both
functions store the whole batch's keys and values first, and then read only the pages.
"""

import math

import torch
from torch import Tensor

from megatron_rl.ops.pages import LayerPages, Spans
from megatron_rl.ops.triton.arithmetic import ceil_div, power_of_two
from megatron_rl.ops.triton.decode_attention import SPLIT, attend_to_splits, merge_splits
from megatron_rl.ops.triton.launch import has_warp_groups, launch
from megatron_rl.ops.triton.page_softmax import PAGE
from megatron_rl.ops.triton.page_store import store
from megatron_rl.ops.triton.prefill_attention import attend_to_spans
from megatron_rl.ops.triton.span_lookup import count_tiles

PAGE_SIZE: int = PAGE.value

_PROGRAMS_TO_FILL_A_GPU = 1024  # About four waves of two programs on each of an H100's 132 SMs.
_LOG2_E = math.log2(math.e)


def allocate(
    pages: int, kv_heads: int, dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns uninitialised keys and values, indexed [page, place, KV head, dim].

    In memory the KV head comes before the place, so that a program reads one unbroken block.
    """
    keys, values = torch.empty(2, pages, kv_heads, PAGE_SIZE, dim, dtype=dtype, device=device)
    return keys.transpose(1, 2), values.transpose(1, 2)


def decode(
    query: Tensor, key: Tensor, value: Tensor, pages: LayerPages, spans: Spans, scale: float
) -> Tensor:
    """Attends with one new token a span. A row's bits do not depend on the rest of its batch."""
    query, key, value = map(_with_unit_stride, (query, key, value))
    store(key, value, pages, spans, decoding=True)

    (rows, heads, dim), kv_heads, table_width = query.shape, key.shape[1], spans.table.shape[1]
    group, padded_dim = heads // kv_heads, max(16, power_of_two(dim))
    table_splits = ceil_div(table_width * PAGE_SIZE, SPLIT.value)
    most_splits = table_splits + 1  # The prefix and the own tokens may each end in a short split.
    means = query.new_empty((rows, heads, most_splits, dim), dtype=torch.float32)
    log_masses = query.new_empty((rows, heads, most_splits), dtype=torch.float32)
    # Even a full batch gets two lanes, so that one long row does not finish far behind the rest.
    lanes = min(table_splits, max(2, _PROGRAMS_TO_FILL_A_GPU // max(1, rows * kv_heads)))
    queries, step = _decode_tile(padded_dim, query.dtype)
    launch(
        attend_to_splits,
        (kv_heads, rows, lanes),
        *(query, *query.stride()[:2], pages.addresses, spans.table, table_width, spans.rows, rows),
        *(scale * _LOG2_E, means, log_masses, most_splits),
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        PADDED_DIM=padded_dim,
        SHARED_QUERIES=max(queries, power_of_two(group)),
        OWN_QUERIES=max(16, power_of_two(group)),
        STEP=step,
        num_warps=4,
        num_stages=3,
    )

    out, pairs = query.new_empty(query.shape), 512 // padded_dim
    launch(
        merge_splits,
        (ceil_div(rows * heads, pairs),),
        *(means, log_masses, most_splits, spans.rows, rows, out),
        HEADS=heads,
        DIM=dim,
        PADDED_DIM=padded_dim,
        PAIRS=pairs,
    )
    return out


def prefill(
    query: Tensor, key: Tensor, value: Tensor, pages: LayerPages, spans: Spans, scale: float
) -> Tensor:
    """Attends causally with any number of new tokens a span."""
    query, key, value = map(_with_unit_stride, (query, key, value))
    store(key, value, pages, spans, decoding=False)

    (tokens, heads, dim), kv_heads, span_count = query.shape, key.shape[1], len(spans.rows)
    group, padded_dim = heads // kv_heads, max(16, power_of_two(dim))
    queries, step = _prefill_tile(padded_dim, query.dtype)
    out = query.new_empty(query.shape)
    launch(
        attend_to_spans,
        (count_tiles(tokens * group, span_count, queries) * kv_heads,),
        *(query, *query.stride()[:2], pages.addresses, spans.table, spans.table.shape[1]),
        *(spans.rows, span_count, scale * _LOG2_E, out),
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        PADDED_DIM=padded_dim,
        QUERIES=queries,
        STEP=step,
        num_warps=8,
        num_stages=3,
    )
    return out


def _decode_tile(padded_dim: int, dtype: torch.dtype) -> tuple[int, int]:
    """Returns how many queries of siblings, and how many places, a program takes at a time."""
    size = _register_cost(padded_dim, dtype)
    return (64, 64) if size <= 128 else (32, 32) if size <= 256 else (16, 16)


def _prefill_tile(padded_dim: int, dtype: torch.dtype) -> tuple[int, int]:
    """Returns the most queries and places that eight warps can take at a time without spilling."""
    size = _register_cost(padded_dim, dtype)
    if size <= 128:
        return 128, 64 if size <= 64 or has_warp_groups() else 32
    if size <= 256:
        return (128, 32) if has_warp_groups() and dtype != torch.float32 else (64, 16)
    return 32, 16


def _register_cost(padded_dim: int, dtype: torch.dtype) -> int:
    # Without tensor cores, a product in fp32 keeps far more in registers.
    return padded_dim * (4 if dtype == torch.float32 else 1)


def _with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()
