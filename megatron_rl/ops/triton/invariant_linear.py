"""Batch-invariant products: one program sums the whole depth of its tile, in order.

Every tile gives the same bits. All have at least 64 rows, below which a recent GPU would multiply
with another instruction.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.ops.triton.arithmetic import add_product, ceil_div, power_of_two
from megatron_rl.ops.triton.launch import INTERPRETED, compute_capability, launch

# One for each of an H100's SMs. The interpreter runs one at a time.
_PROGRAMS_AT_ONCE = 1 if INTERPRETED else 132
_ROW_TILES_A_BAND = tl.constexpr(8)


class _ProductTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# The smallest first. These fit in the 99 KB of shared memory that every GPU has.
_TILES = {
    torch.bfloat16: [
        _ProductTile(64, 32, 64, 4, 8),
        _ProductTile(64, 64, 64, 4, 5),
        _ProductTile(64, 128, 64, 4, 4),
        _ProductTile(128, 128, 64, 8, 3),
    ],
    torch.float32: [_ProductTile(64, 64, 16, 8, 3)],
}
# The fastest on an H100, whose instruction takes 16 of the depth at a time whatever the tile's is.
_HOPPER_TILES = _TILES | {
    torch.bfloat16: [
        _ProductTile(64, 16, 256, 4, 5),
        _ProductTile(64, 32, 64, 4, 8),
        _ProductTile(64, 64, 128, 4, 6),
        _ProductTile(64, 128, 128, 4, 4),
        _ProductTile(128, 128, 64, 8, 6),
        _ProductTile(128, 256, 64, 8, 4),
    ]
}


def by_head(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    (tokens, heads, inputs), outputs = x.shape, weight.shape[1]
    out = x.new_empty((tokens, heads, outputs), dtype=dtype)
    tile = _tile_for(tokens, heads, outputs, x.dtype)
    launch(
        _multiply_rows,
        (ceil_div(tokens, tile.rows) * ceil_div(outputs, tile.columns), heads),
        *(x, *x.stride(), weight, *weight.stride(), out, tokens),
        HEADS=heads,
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=min(tile.depth, max(power_of_two(inputs), 64)),  # An adapter's rank is small.
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=255,  # Left alone, the assembler spills to reach a round number of registers.
    )
    return out


def tiles_of(dtype: torch.dtype) -> list[_ProductTile]:
    return (_HOPPER_TILES if compute_capability() == 90 else _TILES)[dtype]


def _tile_for(tokens: int, heads: int, outputs: int, dtype: torch.dtype) -> _ProductTile:
    """Returns the smallest whose programs all run at once, or else the largest."""
    rows = max(power_of_two(tokens), 64)  # So that few kernels compile.
    for tile in (tile for tile in tiles_of(dtype) if tile.rows <= rows):
        if rows // tile.rows * ceil_div(outputs, tile.columns) * heads <= _PROGRAMS_AT_ONCE:
            break
    return tile


@triton.jit(do_not_specialize=["tokens"])
def _multiply_rows(
    x: tl.tensor,
    token_stride: tl.tensor,
    x_head_stride: tl.tensor,
    x_input_stride: tl.tensor,
    weight: tl.tensor,
    head_stride: tl.tensor,
    output_stride: tl.tensor,
    input_stride: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Programs go down a band of rows and then across, so that neighbours share the L2 cache."""
    BAND: tl.constexpr = _ROW_TILES_A_BAND * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    top, place = tl.program_id(0) // BAND * _ROW_TILES_A_BAND, tl.program_id(0) % BAND
    height = tl.minimum((tokens + ROWS - 1) // ROWS - top, _ROW_TILES_A_BAND)
    rows = (top + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    head, depths = tl.program_id(1).to(tl.int64), tl.arange(0, DEPTH)
    has_row, has_column = rows < tokens, columns < OUTPUTS

    left = x + head * x_head_stride + rows * token_stride + depths[None, :] * x_input_stride
    right = weight + head * head_stride + columns * output_stride + depths[:, None] * input_stride
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        left_mask, right_mask = has_row, has_column
        if INPUTS % DEPTH != 0:
            left_mask &= (depths < INPUTS - first)[None, :]
            right_mask &= (depths < INPUTS - first)[:, None]
        block = tl.load(left + first * x_input_stride, left_mask, other=0.0)
        total = add_product(total, block, tl.load(right + first * input_stride, right_mask, 0.0))
    tl.store(out + (rows * HEADS + head) * OUTPUTS + columns, total, has_row & has_column)
