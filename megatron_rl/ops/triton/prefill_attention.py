"""Causal attention of runs of new tokens over their cached pages."""

import triton
import triton.language as tl

from megatron_rl.ops.triton.page_softmax import PAGE, attend, find_cache, start_softmax
from megatron_rl.ops.triton.span_lookup import CACHED, COUNT, FIRST, SHARED, SLOT, find_tile


@triton.jit(
    do_not_specialize=["table_width", "span_count"], do_not_specialize_on_alignment=["spans"]
)
def attend_to_spans(
    query: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    addresses: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program takes a tile of one span's (token, head) pairs that share a KV head."""
    # A span's later tiles have the most work, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % KV_HEADS
    span, first_pair = find_tile(spans, span_count, program // KV_HEADS, GROUP, QUERIES)
    count = tl.load(span + COUNT)
    if first_pair >= count * GROUP:
        return
    shared, cached = tl.load(span + SHARED), tl.load(span + CACHED)
    pairs, dims = first_pair + tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :]
    tokens = (tl.load(span + FIRST) + pairs // GROUP).to(tl.int64)[:, None]
    heads = (kv_head * GROUP + pairs % GROUP).to(tl.int64)[:, None]
    mask = (pairs < count * GROUP)[:, None] & (dims < DIM)
    tile = tl.load(query + tokens * token_stride + heads * head_stride + dims, mask, other=0.0)

    keys, values = find_cache(addresses, query)
    cache = (keys, values, kv_head)
    prefix = table + tl.load(span + SLOT).to(tl.int64) * table_width
    own = prefix + (shared + PAGE - 1) // PAGE
    # Every query of the tile sees the places before the diagonal, so those need no mask.
    diagonal = (cached + first_pair // GROUP) // STEP * STEP
    stop = cached + tl.minimum(count, (first_pair + QUERIES - 1) // GROUP + 1)
    positions = cached + pairs // GROUP

    softmax = start_softmax(QUERIES, PADDED_DIM)
    softmax = attend(
        softmax, tile, scale, cache, prefix, 0, shared, None, KV_HEADS, DIM, STEP, True
    )
    softmax = attend(
        softmax, tile, scale, cache, own, 0, diagonal, None, KV_HEADS, DIM, STEP, False
    )
    _, mass, total = attend(
        softmax, tile, scale, cache, own, diagonal, stop, positions, KV_HEADS, DIM, STEP, True
    )
    tl.store(out + (tokens * (KV_HEADS * GROUP) + heads) * DIM + dims, total / mass[:, None], mask)
