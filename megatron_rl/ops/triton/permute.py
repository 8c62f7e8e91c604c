"""Sums the rows that are copies of one token, in one pass and without atomics."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.ops.triton.arithmetic import ceil_div, power_of_two
from megatron_rl.ops.triton.launch import launch

_ELEMENTS_A_PROGRAM = 1024


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Row t of the result is the sum of `rows[places[t]]`. Both are contiguous."""
    (tokens, copies), width = places.shape, rows.shape[1]
    out = rows.new_empty((tokens, width))
    columns = min(power_of_two(width), _ELEMENTS_A_PROGRAM)
    height = _ELEMENTS_A_PROGRAM // columns
    launch(
        _sum_rows,
        (ceil_div(tokens, height), ceil_div(width, columns)),
        *(rows, places, out, tokens),
        COPIES=copies,
        WIDTH=width,
        ROWS=height,
        COLUMNS=columns,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _sum_rows(
    rows: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists = (own < tokens) & (columns < WIDTH)
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for copy in tl.static_range(COPIES):
        place = tl.load(places + own * COPIES + copy, own < tokens, other=0)
        total += tl.load(rows + place * WIDTH + columns, exists, other=0.0).to(tl.float32)
    tl.store(out + own * WIDTH + columns, total, exists)
