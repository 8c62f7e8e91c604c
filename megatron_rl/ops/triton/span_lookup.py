"""How kernels read `Spans.rows`."""

import triton
import triton.language as tl

from megatron_rl.ops import pages

# A kernel may read only the globals that are constexprs.
SLOT = tl.constexpr(pages.SLOT)
SHARED = tl.constexpr(pages.SHARED)
CACHED = tl.constexpr(pages.CACHED)
FIRST = tl.constexpr(pages.FIRST)
COUNT = tl.constexpr(pages.COUNT)
SIBLINGS = tl.constexpr(pages.SIBLINGS)
SPAN_COLUMNS = tl.constexpr(pages.SPAN_COLUMNS)

_SPANS_A_STEP = tl.constexpr(128)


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
