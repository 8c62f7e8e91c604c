"""What the kernels of paged attention share: reading `Spans.rows`, and the running softmax.

A softmax is a tuple of fp32 tensors: each query's largest score [queries], its mass relative to
that score [queries], and its weighted sum of values [queries, dim]. Scores are in base 2.

If ROPE is not 0, the cache holds latents: a key has DIM + ROPE dimensions, and its first DIM are
also its value. A query's floor is the first place that its window reaches.
"""

import math

import triton
import triton.language as tl

from megatron_rl.ops import pages
from megatron_rl.ops.triton.arithmetic import LOWEST, add_product

# A kernel may read only the globals that are constexprs.
SLOT = tl.constexpr(pages.SLOT)
SHARED = tl.constexpr(pages.SHARED)
CACHED = tl.constexpr(pages.CACHED)
FIRST = tl.constexpr(pages.FIRST)
COUNT = tl.constexpr(pages.COUNT)
SIBLINGS = tl.constexpr(pages.SIBLINGS)
SPAN_COLUMNS = tl.constexpr(pages.SPAN_COLUMNS)

_SPANS_A_STEP = tl.constexpr(128)

PAGE = tl.constexpr(64)
LOG2_E = tl.constexpr(math.log2(math.e))


def count_tiles(items: int, spans: int, tile: int) -> int:
    """Returns how many tiles `find_tile` numbers. At most one for each span is empty."""
    return items // tile + spans


@triton.jit
def find_tile(
    spans: tl.tensor,
    span_count: tl.tensor,
    tile: tl.tensor,
    ITEMS_A_TOKEN: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple:
    """Returns a pointer to the tile's span, and the tile's first item within that span.

    Span s starts at tile `s + its first item // TILE`. The grid therefore follows the batch's
    tokens, however unevenly the spans divide them.
    """
    started = tl.full([_SPANS_A_STEP], 0, tl.int32)
    for start in range(0, span_count, _SPANS_A_STEP):
        numbers = start + tl.arange(0, _SPANS_A_STEP)
        exists = numbers < span_count
        firsts = tl.load(spans + numbers * SPAN_COLUMNS + FIRST, exists, other=0)
        started += (exists & (numbers + firsts * ITEMS_A_TOKEN // TILE <= tile)).to(tl.int32)
    number = tl.sum(started) - 1
    span = spans + number * SPAN_COLUMNS
    return span, (tile - number - tl.load(span + FIRST) * ITEMS_A_TOKEN // TILE) * TILE


@triton.jit
def find_cache(addresses: tl.tensor, like: tl.tensor) -> tuple:
    """Returns pointers to the keys and the values, of the same type as the pointer `like`."""
    keys = tl.load(addresses).to(like.dtype)
    values = tl.load(addresses + 1).to(like.dtype)
    # Without the alignment, the compiler would load one element at a time.
    return tl.multiple_of(keys, 16), tl.multiple_of(values, 16)


@triton.jit
def start_softmax(QUERIES: tl.constexpr, PADDED_DIM: tl.constexpr) -> tuple:
    return (
        tl.full([QUERIES], LOWEST, tl.float32),
        tl.full([QUERIES], 0, tl.float32),
        tl.full([QUERIES, PADDED_DIM], 0, tl.float32),
    )


@triton.jit
def start_at_sinks(softmax: tl.tuple, sinks: tl.tensor) -> tuple:
    """Adds to an empty softmax one logit with no value. `sinks` [queries] points to the logits."""
    _, mass, total = softmax
    return tl.maximum(tl.load(sinks).to(tl.float32) * LOG2_E, LOWEST), mass + 1, total


@triton.jit
def load_queries(
    starts: tl.tensor,
    exists: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROPE: tl.constexpr,
) -> tuple:
    """Returns one tile, or two for latents. `starts` and `exists` are [queries, 1]."""
    dims = tl.arange(0, PADDED_DIM)[None, :]
    tile = tl.load(starts + dims, exists & (dims < DIM), other=0.0)
    if ROPE:
        dims = tl.arange(0, 16 if ROPE <= 16 else triton.next_power_of_2(ROPE))[None, :]
        return tile, tl.load(starts + DIM + dims, exists & (dims < ROPE), other=0.0)
    else:
        return (tile,)


@triton.jit
def attend(
    softmax: tl.tuple,
    queries: tl.tuple,
    scale: tl.tensor,
    cache: tl.tuple,
    page_list: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    floors: tl.tensor,
    positions: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    STEP: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple:
    """Adds the places from `start` to `stop` of the pages in `page_list` to the softmax.

    `cache` holds the keys, the values and the KV head. `start` is a multiple of STEP, and so is
    `stop` unless MASKED. If MASKED, a query sees only the places from its floor to its position.
    Each of `floors` and `positions` is [queries], or None for no bound.
    """
    peak, mass, total = softmax
    keys, values, kv_head = cache
    steps, dims = tl.arange(0, STEP), tl.arange(0, queries[0].shape[1])
    within_step = steps[:, None] * (DIM + ROPE) + dims[None, :]
    # Each step looks up the next one's page. Were it to look up its own, the compiler would spend
    # a stage of its pipeline on that, and fetch no keys while it computes.
    page = tl.load(page_list + start // PAGE, start < stop, other=0)
    # Triton 3.9 loses the pages' alignment unless a window's loops count from zero.
    origin = 0 if floors is None else start
    for count in range(start - origin, stop - origin, STEP):
        first = origin + count
        place_in_page = first - first // PAGE * PAGE
        offset = ((page.to(tl.int64) * KV_HEADS + kv_head) * PAGE + place_in_page) * (DIM + ROPE)
        offset = tl.multiple_of(offset, 16)
        page = tl.load(page_list + (first + STEP) // PAGE, first + STEP < stop, other=0)
        places = first + steps
        stored = dims[None, :] < DIM
        if MASKED:  # Unused places may hold NaN, which a weight of zero would not remove.
            stored = stored & (places[:, None] < stop)
        key = tl.load(keys + offset + within_step, stored, other=0.0)
        if ROPE:
            rope_dims = tl.arange(0, queries[1].shape[1])[None, :]
            has_rope = rope_dims < ROPE
            if MASKED:
                has_rope = has_rope & (places[:, None] < stop)
            within_ropes = steps[:, None] * (DIM + ROPE) + DIM + rope_dims
            rope = tl.load(keys + offset + within_ropes, has_rope, other=0.0)
            value, scores = key, add_product(None, queries[1], tl.trans(rope))
        else:
            value, scores = tl.load(values + offset + within_step, stored, other=0.0), None

        scores = add_product(scores, queries[0], tl.trans(key))
        if MASKED:
            if positions is None:
                visible = places[None, :] < stop
            else:
                visible = places[None, :] <= positions[:, None]
            if floors is not None:
                visible = visible & (places[None, :] >= floors[:, None])
            scores = tl.where(visible, scores, float("-inf"))
        # Fused by hand, or the compiler could round a step otherwise with a mask than without.
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
        decay = tl.exp2(peak - new_peak)
        peak, mass = new_peak, tl.fma(mass, decay, tl.sum(weights, 1))
        total = add_product(total * decay[:, None], weights.to(value.dtype), value)
    return peak, mass, total
