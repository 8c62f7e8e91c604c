"""The grouped product and its weights' gradient, each in one launch for any number of groups.

Every sum is one program's, so there are no atomics, and a row's bits do not depend on other rows.
The groups' matrices stay where they lie, and the kernels find them in a table of addresses.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.ops.triton.arithmetic import add_product, ceil_div, power_of_two
from megatron_rl.ops.triton.launch import launch
from megatron_rl.runtime.device import to_device

_ALIGNMENT = tl.constexpr(16)
# A tile's longest side, and the depth of a step.
_TILES = {torch.bfloat16: (128, 64), torch.float32: (64, 16)}
_ELEMENT_TYPES = {torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
# Left alone, the assembler spills to reach a round number of registers.
_OPTIONS = {"num_warps": 8, "num_stages": 4, "maxnreg": 255}


class _AddressTable(NamedTuple):
    addresses: Tensor
    is_aligned: bool  # Megatron may pack its buffers without padding.


def product(
    out: Tensor, x: Tensor, weights: Sequence[Tensor], bounds: Tensor, *, transposed: bool
) -> None:
    """Writes each group's rows of `x` times its weight, or times that weight's transpose."""
    (count, inputs), outputs, groups = x.shape, out.shape[1], len(weights)
    (rows, depth), table = _TILES[x.dtype], _table_of(weights)
    columns = _fitted(outputs, rows)
    most_tiles = count // rows + min(groups, count)
    launch(
        _multiply_groups,
        (most_tiles * ceil_div(outputs, columns),),
        *(out, x, table.addresses, bounds),
        ALIGNED=table.is_aligned,
        TRANSPOSED=transposed,
        GROUPS=groups,
        PADDED_GROUPS=power_of_two(groups),
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=_fitted(inputs, depth),
        **_OPTIONS,
    )


def add_outer_products(totals: Sequence[Tensor], d_out: Tensor, x: Tensor, bounds: Tensor) -> None:
    """Adds each group's `d_out^T x` to its total, which may be wider than they are."""
    outputs, inputs = d_out.shape[1], x.shape[1]
    (side, depth), table = _TILES[x.dtype], _table_of(totals)
    # Without alignment, each element's address takes registers, and a whole tile would spill.
    rows, columns = _fitted(outputs, side), _fitted(inputs, side if table.is_aligned else side // 2)
    launch(
        _add_outer_products,
        (ceil_div(outputs, rows) * ceil_div(inputs, columns), len(totals)),
        *(table.addresses, d_out, x, bounds),
        ALIGNED=table.is_aligned,
        TOTAL_TYPE=_ELEMENT_TYPES[totals[0].dtype],
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=depth,
        **_OPTIONS,
    )


def _fitted(size: int, at_most: int) -> int:
    """Returns a tile's side. An adapter's rank is small, but `tl.dot` needs 16."""
    return min(max(power_of_two(size), 16), at_most)


def _table_of(tensors: Sequence[Tensor]) -> _AddressTable:
    """Offloading moves weights and gradients, so their addresses are read at every call."""
    return _table(tuple(tensor.data_ptr() for tensor in tensors), tensors[0].device)


@lru_cache(maxsize=4096)  # A layer has at most ten.
def _table(addresses: tuple[int, ...], device: torch.device) -> _AddressTable:
    array = np.array(addresses, np.int64)
    return _AddressTable(to_device(array, device), not (array % _ALIGNMENT.value).any())


@triton.jit
def _multiply_groups(
    out: tl.tensor,
    x: tl.tensor,
    addresses: tl.tensor,
    bounds: tl.tensor,
    ALIGNED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each group's rows are cut into tiles. A program writes some columns of one tile."""
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, numbers = tl.program_id(0) // ACROSS, tl.arange(0, PADDED_GROUPS)
    starts = tl.load(bounds + numbers, numbers < GROUPS, other=0)
    ends = tl.load(bounds + numbers + 1, numbers < GROUPS, other=0)
    tiles = ((ends - starts).to(tl.int32) + ROWS - 1) // ROWS
    passed = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(passed.to(tl.int32))
    if group >= GROUPS:
        return
    top = tl.load(bounds + group) + (tile - tl.sum(tl.where(passed, tiles, 0))) * ROWS
    rows = tl.arange(0, ROWS)[:, None]
    in_group = rows < (tl.load(bounds + group + 1) - top).to(tl.int32)

    weight = tl.load(addresses + group).to(x.dtype)
    if ALIGNED:
        weight = tl.multiple_of(weight, _ALIGNMENT)
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depths = tl.arange(0, DEPTH)
    COLUMN_STRIDE: tl.constexpr = INPUTS if TRANSPOSED else 1
    DEPTH_STRIDE: tl.constexpr = 1 if TRANSPOSED else OUTPUTS
    inputs = x + top * INPUTS + (rows * INPUTS + depths[None, :])
    weights = weight + (columns * COLUMN_STRIDE + depths[:, None] * DEPTH_STRIDE)
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        input_mask, weight_mask = in_group, columns < OUTPUTS
        if INPUTS % DEPTH != 0:
            input_mask &= (first + depths < INPUTS)[None, :]
            weight_mask &= (first + depths < INPUTS)[:, None]
        left = tl.load(inputs + first, input_mask, other=0.0)
        right = tl.load(weights + first * DEPTH_STRIDE, weight_mask, other=0.0)
        total = add_product(total, left, right)
    cells = out + top * OUTPUTS + (rows * OUTPUTS + columns)
    tl.store(cells, total, in_group & (columns < OUTPUTS))


@triton.jit
def _add_outer_products(
    addresses: tl.tensor,
    d_out: tl.tensor,
    x: tl.tensor,
    bounds: tl.tensor,
    ALIGNED: tl.constexpr,
    TOTAL_TYPE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program adds to one tile of one group's total, going through that group's rows in order."""
    ACROSS: tl.constexpr = (INPUTS + COLUMNS - 1) // COLUMNS
    group = tl.program_id(1)
    start = tl.load(bounds + group)
    count = (tl.load(bounds + group + 1) - start).to(tl.int32)
    if count == 0:
        return
    rows = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depths = tl.arange(0, DEPTH)
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for first in range(0, count, DEPTH):
        in_group = first + depths < count
        lefts = d_out + (start + first) * OUTPUTS + (depths[None, :] * OUTPUTS + rows)
        rights = x + (start + first) * INPUTS + (depths[:, None] * INPUTS + columns)
        left = tl.load(lefts, in_group[None, :] & (rows < OUTPUTS), other=0.0)
        right = tl.load(rights, in_group[:, None] & (columns < INPUTS), other=0.0)
        total = add_product(total, left, right)

    target = tl.load(addresses + group).to(tl.pointer_type(TOTAL_TYPE))
    if ALIGNED:
        target = tl.multiple_of(target, _ALIGNMENT)
    cells, exists = target + (rows * INPUTS + columns), (rows < OUTPUTS) & (columns < INPUTS)
    tl.store(cells, total + tl.load(cells, exists).to(tl.float32), exists)
