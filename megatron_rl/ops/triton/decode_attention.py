"""Attention of one new token a row, over splits of its context that are merged afterwards.

A row's splits are those of its prefix and then those of its own tokens. Each leaves its mean value
in `means` [rows, heads, splits, dim], and the log of its mass in `log_masses` [rows, heads,
splits]. Neither the splits nor their order depends on the batch, so a row's bits do not either.

With a window, a row's entries in both tensors start at the first split that its window reaches.
"""

import triton
import triton.language as tl

from megatron_rl.ops.triton.pages import (
    CACHED,
    PAGE,
    SHARED,
    SIBLINGS,
    SLOT,
    SPAN_COLUMNS,
    attend,
    find_cache,
    load_queries,
    start_at_sinks,
    start_softmax,
)

_SPLITS_A_STEP = tl.constexpr(8)


@triton.jit(
    do_not_specialize=["table_width", "rows", "most_splits"],
    do_not_specialize_on_alignment=["spans"],
)
def attend_to_splits(
    query: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    addresses: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    means: tl.tensor,
    log_masses: tl.tensor,
    most_splits: tl.tensor,
    WINDOW: tl.constexpr,
    SPLIT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROPE: tl.constexpr,
    SHARED_QUERIES: tl.constexpr,
    OWN_QUERIES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The grid is (groups, rows, lanes). The lanes of a row take its splits in turn.

    A group is some or all of the heads that share a KV head.
    """
    group, row = tl.program_id(0), tl.program_id(1)
    lane, lanes = tl.program_id(2), tl.num_programs(2)
    span = spans + row * SPAN_COLUMNS
    shared, own = tl.load(span + SHARED), tl.load(span + CACHED) + 1
    siblings = tl.load(span + SIBLINGS)
    page_list = table + tl.load(span + SLOT).to(tl.int64) * table_width
    keys, values = find_cache(addresses, query)
    queries = (query, token_stride, head_stride, scale, spans, group)
    cache = (keys, values, group // (HEADS // GROUP // KV_HEADS))
    workspace = (means, log_masses, most_splits)

    # A tile of siblings reads each split of its prefix once. All the members' lanes share that
    # work, so a long prefix does not wait for the leader's alone.
    TILE_ROWS: tl.constexpr = SHARED_QUERIES // GROUP
    rank = siblings % TILE_ROWS
    if (rank * lanes + lane) * SPLIT < shared:
        leader, later = row - rank, tl.arange(0, SHARED_QUERIES)
        in_reach = (later < TILE_ROWS) & (leader + later < rows)
        counts = tl.load(spans + (leader + later) * SPAN_COLUMNS + SIBLINGS, in_reach, other=-1)
        members = tl.sum((counts == siblings - rank + later).to(tl.int32))
        if WINDOW is None:
            part = (page_list, 0, shared, 0, 0)
        else:
            # Only the shortest member's table is sure to list every page that the tile sees.
            tile_spans, is_member = spans + (leader + later) * SPAN_COLUMNS, later < members
            cached = tl.load(tile_spans + CACHED, is_member, other=WINDOW)
            least, shortest = tl.min(cached, 0, return_indices=True)
            slot = tl.load(spans + (leader + shortest) * SPAN_COLUMNS + SLOT, shortest < members, 0)
            floor = tl.maximum(shared + least + 1 - WINDOW, 0)
            length = tl.where(floor < shared, shared, 0)
            part = (table + slot.to(tl.int64) * table_width, floor, length, 0, 0)
        turns = (rank * lanes + lane, members * lanes)
        _attend_to_part(
            queries, leader, members, cache, part, turns, workspace,
            WINDOW, SPLIT, HEADS, KV_HEADS, GROUP, DIM, PADDED_DIM, ROPE, SHARED_QUERIES, STEP,
        )  # fmt: skip

    # The lanes go backwards here, so that the first ones do not get the most of both parts.
    if (lanes - 1 - lane) * SPLIT < own:
        own_floor = 0 if WINDOW is None else tl.maximum(own - WINDOW, 0)
        own_pages = page_list + (shared + PAGE - 1) // PAGE
        part = (own_pages, own_floor, own, shared, (shared + SPLIT - 1) // SPLIT)
        _attend_to_part(
            queries, row, 1, cache, part, (lanes - 1 - lane, lanes), workspace,
            WINDOW, SPLIT, HEADS, KV_HEADS, GROUP, DIM, PADDED_DIM, ROPE, OWN_QUERIES, STEP,
        )  # fmt: skip


@triton.jit
def _attend_to_part(
    queries: tl.tuple,
    first_row: tl.tensor,
    row_count: tl.tensor,
    cache: tl.tuple,
    part: tl.tuple,
    turns: tl.tuple,
    workspace: tl.tuple,
    WINDOW: tl.constexpr,
    SPLIT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROPE: tl.constexpr,
    QUERIES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Fills in this program's splits of a prefix or of a row's own tokens.

    `part` holds the pages, the lowest floor, the length, and the tokens and splits before it.
    """
    query, token_stride, head_stride, scale, spans, group = queries
    page_list, lowest, length, earlier_tokens, earlier_splits = part
    first_split, split_stride = turns
    means, log_masses, most_splits = workspace

    pairs, dims = tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :]
    rows = (first_row + pairs // GROUP).to(tl.int64)
    heads = (group * GROUP + pairs % GROUP).to(tl.int64)
    exists = pairs < row_count * GROUP
    starts = query + (rows * token_stride + heads * head_stride)[:, None]
    tiles = load_queries(starts, exists[:, None], DIM, PADDED_DIM, ROPE)
    if WINDOW is None:
        floors = None
    else:
        shared = tl.load(spans + first_row * SPAN_COLUMNS + SHARED)
        own = tl.load(spans + rows * SPAN_COLUMNS + CACHED, exists, other=0) + 1
        floors = shared + own - WINDOW - earlier_tokens
        earlier_splits -= _splits_before_window(shared, own, WINDOW, SPLIT)
        first_split += lowest // SPLIT
    splits = (length + SPLIT - 1) // SPLIT
    # Addresses hoisted out of this loop would crowd the inner one's registers.
    for split in tl.range(first_split, splits, split_stride, disable_licm=True):
        start, stop, filled = split * SPLIT, tl.minimum(length, (split + 1) * SPLIT), exists
        if WINDOW is not None:
            start, filled = tl.maximum(start, lowest // STEP * STEP), exists & (floors < stop)
        peak, mass, total = attend(
            start_softmax(QUERIES, PADDED_DIM), tiles, scale, cache, page_list, start, stop,
            floors, None, KV_HEADS, DIM, ROPE, STEP, True,
        )  # fmt: skip
        entries = (rows * HEADS + heads) * most_splits + earlier_splits + split
        mask = filled[:, None] & (dims < DIM)
        tl.store(means + entries[:, None] * DIM + dims, total / mass[:, None], mask)
        tl.store(log_masses + entries, peak + tl.log2(mass), filled)


@triton.jit
def _splits_before_window(
    shared: tl.tensor, own: tl.tensor, WINDOW: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tensor:
    within_prefix = tl.maximum(shared + own - WINDOW, 0) // SPLIT
    within_own = (shared + SPLIT - 1) // SPLIT + (own - WINDOW) // SPLIT
    return tl.where(own < WINDOW, within_prefix, within_own)


@triton.jit(
    do_not_specialize=["rows", "most_splits"], do_not_specialize_on_alignment=["spans", "sinks"]
)
def merge_splits(
    means: tl.tensor,
    log_masses: tl.tensor,
    most_splits: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    WINDOW: tl.constexpr,
    SPLIT: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A program merges a tile of (row, head) pairs. A step past a row's splits changes no bit."""
    pairs = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    dims = tl.arange(0, PADDED_DIM)
    exists = pairs // HEADS < rows
    span = spans + tl.minimum(pairs // HEADS, rows - 1) * SPAN_COLUMNS
    shared, cached = tl.load(span + SHARED), tl.load(span + CACHED)
    counts = (shared + SPLIT - 1) // SPLIT + cached // SPLIT + 1
    if WINDOW is not None:
        counts -= _splits_before_window(shared, cached + 1, WINDOW, SPLIT)
    counts = tl.where(exists, counts, 0)

    softmax = start_softmax(PAIRS, PADDED_DIM)
    if sinks is not None:
        softmax = start_at_sinks(softmax, sinks + pairs % HEADS)
    peak, mass, total = softmax
    for first in range(0, tl.max(counts), _SPLITS_A_STEP):
        splits = first + tl.arange(0, _SPLITS_A_STEP)[None, :]
        entries, filled = pairs[:, None] * most_splits + splits, splits < counts[:, None]
        log_mass = tl.load(log_masses + entries, filled, other=float("-inf"))
        mask = filled[:, :, None] & (dims < DIM)[None, None, :]
        mean = tl.load(means + entries[:, :, None] * DIM + dims[None, None, :], mask, other=0.0)
        new_peak = tl.maximum(peak, tl.max(log_mass, 1))
        weights, decay = tl.exp2(log_mass - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        total = total * decay[:, None] + tl.sum(weights[:, :, None] * mean, 1)
    wanted = exists[:, None] & (dims < DIM)[None, :]
    tl.store(out + pairs[:, None] * DIM + dims[None, :], total / mass[:, None], wanted)
