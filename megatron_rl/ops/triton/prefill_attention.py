"""Causal attention of runs of new tokens over their cached pages.

Every query takes its keys in the same steps, from the oldest on, and a step that is hidden from it
changes nothing. So its bits do not depend on how its tokens were cut into spans.
"""

import triton
import triton.language as tl

from megatron_rl.ops.triton.pages import (
    CACHED,
    COUNT,
    FIRST,
    PAGE,
    SHARED,
    SLOT,
    attend,
    find_cache,
    find_tile,
    load_queries,
    start_at_sinks,
    start_softmax,
)


@triton.jit(
    do_not_specialize=["table_width", "span_count"],
    do_not_specialize_on_alignment=["spans", "sinks"],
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
    sinks: tl.tensor,
    out: tl.tensor,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROPE: tl.constexpr,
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
    heads = (kv_head * GROUP + pairs % GROUP).to(tl.int64)
    exists = (pairs < count * GROUP)[:, None]
    starts = query + tokens * token_stride + heads[:, None] * head_stride
    tiles = load_queries(starts, exists, DIM, PADDED_DIM, ROPE)

    keys, values = find_cache(addresses, query)
    cache = (keys, values, kv_head)
    prefix = table + tl.load(span + SLOT).to(tl.int64) * table_width
    own = prefix + (shared + PAGE - 1) // PAGE
    # Every query of the tile sees the places before the diagonal, so those need no mask.
    diagonal = (cached + first_pair // GROUP) // STEP * STEP
    stop = cached + tl.minimum(count, (first_pair + QUERIES - 1) // GROUP + 1)
    positions = cached + pairs // GROUP

    softmax = start_softmax(QUERIES, PADDED_DIM)
    if sinks is not None:
        softmax = start_at_sinks(softmax, sinks + heads)
    if WINDOW is None:
        floors, prefix_floors, prefix_start, clear = None, None, 0, 0
    else:
        # Floors count from the first own token, so a negative one lies in the prefix.
        floors, lowest = positions - WINDOW + 1, cached + first_pair // GROUP - WINDOW + 1
        prefix_floors = shared + floors
        prefix_start = tl.where(lowest < 0, tl.maximum(shared + lowest, 0) // STEP * STEP, shared)
        # From here to the diagonal, the places are in every query's window.
        clear = tl.minimum((tl.maximum(stop - WINDOW, 0) + STEP - 1) // STEP * STEP, diagonal)
    softmax = attend(
        softmax, tiles, scale, cache, prefix, prefix_start, shared,
        prefix_floors, None, KV_HEADS, DIM, ROPE, STEP, True,
    )  # fmt: skip
    if WINDOW is not None:
        softmax = attend(
            softmax, tiles, scale, cache, own, tl.maximum(lowest, 0) // STEP * STEP, clear,
            floors, None, KV_HEADS, DIM, ROPE, STEP, True,
        )  # fmt: skip
    softmax = attend(
        softmax, tiles, scale, cache, own, clear, diagonal,
        None, None, KV_HEADS, DIM, ROPE, STEP, False,
    )  # fmt: skip
    _, mass, total = attend(
        softmax, tiles, scale, cache, own, diagonal, stop,
        floors, positions, KV_HEADS, DIM, ROPE, STEP, True,
    )  # fmt: skip
    targets = out + (tokens * (KV_HEADS * GROUP) + heads[:, None]) * DIM + dims
    tl.store(targets, total / mass[:, None], exists & (dims < DIM))
