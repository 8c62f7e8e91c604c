"""Attention of one new token a row, over splits of its context that are merged afterwards.

A row's splits are those of its prefix and then those of its own tokens. Each leaves its mean value
in `means` [rows, heads, splits, dim], and the log of its mass in `log_masses` [rows, heads,
splits]. Neither the splits nor their order depends on the batch, so a row's bits do not either.
"""

import triton
import triton.language as tl

from megatron_rl.ops.triton.page_softmax import PAGE, attend, find_cache, start_softmax
from megatron_rl.ops.triton.span_lookup import CACHED, SHARED, SIBLINGS, SLOT, SPAN_COLUMNS

SPLIT = tl.constexpr(512)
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
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SHARED_QUERIES: tl.constexpr,
    OWN_QUERIES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The grid is (KV heads, rows, lanes). The lanes of a row take its splits in turn."""
    kv_head, row = tl.program_id(0), tl.program_id(1)
    lane, lanes = tl.program_id(2), tl.num_programs(2)
    span = spans + row * SPAN_COLUMNS
    shared, own = tl.load(span + SHARED), tl.load(span + CACHED) + 1
    siblings = tl.load(span + SIBLINGS)
    page_list = table + tl.load(span + SLOT).to(tl.int64) * table_width
    keys, values = find_cache(addresses, query)
    queries, cache = (query, token_stride, head_stride, scale), (keys, values, kv_head)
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
        part = (page_list, shared, 0)
        turns = (rank * lanes + lane, members * lanes)
        _attend_to_part(
            queries, leader, members, cache, part, turns, workspace,
            KV_HEADS, GROUP, DIM, PADDED_DIM, SHARED_QUERIES, STEP,
        )  # fmt: skip

    # The lanes go backwards here, so that the first ones do not get the most of both parts.
    if (lanes - 1 - lane) * SPLIT < own:
        part = (page_list + (shared + PAGE - 1) // PAGE, own, (shared + SPLIT - 1) // SPLIT)
        _attend_to_part(
            queries, row, 1, cache, part, (lanes - 1 - lane, lanes), workspace,
            KV_HEADS, GROUP, DIM, PADDED_DIM, OWN_QUERIES, STEP,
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
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Fills in this program's splits of a prefix or of a row's own tokens."""
    query, token_stride, head_stride, scale = queries
    page_list, length, earlier_splits = part
    first_split, split_stride = turns
    means, log_masses, most_splits = workspace

    pairs, dims = tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :]
    rows = (first_row + pairs // GROUP).to(tl.int64)
    heads = (cache[2] * GROUP + pairs % GROUP).to(tl.int64)
    exists = pairs < row_count * GROUP
    mask = exists[:, None] & (dims < DIM)
    tile = tl.load(query + (rows * token_stride + heads * head_stride)[:, None] + dims, mask, 0.0)
    splits = (length + SPLIT - 1) // SPLIT
    # Addresses hoisted out of this loop would crowd the inner one's registers.
    for split in tl.range(first_split, splits, split_stride, disable_licm=True):
        start, stop = split * SPLIT, tl.minimum(length, (split + 1) * SPLIT)
        softmax = start_softmax(QUERIES, PADDED_DIM)
        peak, mass, total = attend(
            softmax, tile, scale, cache, page_list, start, stop, None, KV_HEADS, DIM, STEP, True
        )
        entries = (rows * (KV_HEADS * GROUP) + heads) * most_splits + earlier_splits + split
        tl.store(means + entries[:, None] * DIM + dims, total / mass[:, None], mask)
        tl.store(log_masses + entries, peak + tl.log2(mass), exists)


@triton.jit(do_not_specialize=["rows", "most_splits"], do_not_specialize_on_alignment=["spans"])
def merge_splits(
    means: tl.tensor,
    log_masses: tl.tensor,
    most_splits: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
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
    counts = (tl.load(span + SHARED) + SPLIT - 1) // SPLIT + tl.load(span + CACHED) // SPLIT + 1
    counts = tl.where(exists, counts, 0)

    peak, mass, total = start_softmax(PAIRS, PADDED_DIM)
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
