"""RMSNorm, SwiGLU and RoPE, computed in fp32 and rounded once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.ops.triton.arithmetic import bent, ceil_div, power_of_two, sigmoid
from megatron_rl.ops.triton.launch import launch

_ELEMENTS_A_PROGRAM = 2048
_MOST_PARTIAL_SUMS = 512  # Enough programs to fill a GPU, and few enough sums to add up quickly.


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    """The gains are `offset + weight`."""
    out, rows, shape = torch.empty_like(x), x.numel() // len(weight), _whole_rows(len(weight))
    grid = (ceil_div(rows, shape["ROWS"]),)
    launch(_rms_norm, grid, x, weight, out, rows, epsilon, offset, **shape)
    return out


def rms_norm_backward(
    x: Tensor, weight: Tensor, d_out: Tensor, epsilon: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `x` and of `weight`."""
    d_x, rows, shape = torch.empty_like(x), x.numel() // len(weight), _whole_rows(len(weight))
    programs = min(_MOST_PARTIAL_SUMS, ceil_div(rows, shape["ROWS"]))
    d_weights = x.new_empty((programs, len(weight)), dtype=torch.float32)
    tensors = (x, weight, d_out, d_x, d_weights)
    # Left alone, the assembler spills to reach a round number of registers.
    launch(_rms_norm_backward, (programs,), *tensors, rows, epsilon, offset, maxnreg=128, **shape)
    return d_x, d_weights.sum(dim=0).to(weight.dtype)


def swiglu(x: Tensor, gelu: bool = False) -> Tensor:
    """The last axis holds the gate, then the value."""
    width = x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], width))
    rows = out.numel() // width
    grid, shape = _tiles(rows, width)
    launch(_swiglu, grid, x, out, rows, GELU=gelu, **shape)
    return out


def swiglu_backward(x: Tensor, d_out: Tensor, gelu: bool = False) -> Tensor:
    d_x, width = torch.empty_like(x), d_out.shape[-1]
    rows = d_out.numel() // width
    grid, shape = _tiles(rows, width)
    launch(_swiglu_backward, grid, x, d_out, d_x, rows, GELU=gelu, **shape)
    return d_x


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE to [tokens, heads, dim]. The angles are contiguous fp32 [tokens, dim / 2]."""
    x = x if x.stride(2) == 1 else x.contiguous()
    tokens, heads, dim = x.shape
    out = x.new_empty(x.shape)
    grid, shape = _tiles(tokens * heads, dim // 2)
    launch(_rotate, grid, x, *x.stride()[:2], cos, sin, out, tokens * heads, HEADS=heads, **shape)
    return out


def _whole_rows(width: int) -> dict[str, int]:
    columns = power_of_two(width)
    rows, warps = max(1, _ELEMENTS_A_PROGRAM // columns), min(16, max(4, columns // 512))
    return {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": warps}


def _tiles(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    columns = min(power_of_two(width), _ELEMENTS_A_PROGRAM // 2)
    tile_rows = _ELEMENTS_A_PROGRAM // columns
    grid = (ceil_div(rows, tile_rows) * ceil_div(width, columns),)
    return grid, {"WIDTH": width, "ROWS": tile_rows, "COLUMNS": columns}


@triton.jit
def _locate(
    tile: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple:
    """Returns a tile's rows [ROWS, 1], its columns [1, COLUMNS], and which of its cells exist."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile = tl.cast(tile, tl.int64)
    rows = tile // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tile % ACROSS).to(tl.int32) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < count) & (columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = _locate(tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + rows * WIDTH + columns, mask, other=0.0).to(tl.float32)
    gains = tl.load(weight + columns, columns < WIDTH).to(tl.float32)
    if OFFSET != 0:
        gains += OFFSET
    inverse = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    tl.store(out + rows * WIDTH + columns, values * inverse * gains, mask)


@triton.jit(do_not_specialize=["count"])
def _rms_norm_backward(
    x: tl.tensor,
    weight: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    d_weights: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The programs take the tiles in turn, and each leaves one row of `d_weights`."""
    program, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    gains = tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32)[None, :]
    if OFFSET != 0:
        gains += OFFSET
    d_gains = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for tile in range(program, (count + ROWS - 1) // ROWS, tl.num_programs(0)):
        rows, _, mask = _locate(tile, count, WIDTH, ROWS, COLUMNS)
        offsets = rows * WIDTH + columns[None, :]
        values = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
        d_result = tl.load(d_out + offsets, mask, other=0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
        normed, d_normed = tl.where(mask, values * inverse, 0.0), d_result * gains
        along = tl.sum(d_normed * normed, 1)[:, None] / WIDTH
        tl.store(d_x + offsets, (d_normed - normed * along) * inverse, mask)
        d_gains += d_result * normed
    tl.store(d_weights + program * WIDTH + columns, tl.sum(d_gains, 0), columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _swiglu(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = _locate(tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
    gates = rows * (2 * WIDTH) + columns
    gate = tl.load(x + gates, mask).to(tl.float32)
    value = tl.load(x + gates + WIDTH, mask).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, gate * sigmoid(bent(gate, 1, GELU)) * value, mask)


@triton.jit(do_not_specialize=["count"])
def _swiglu_backward(
    x: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    count: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = _locate(tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
    gates = rows * (2 * WIDTH) + columns
    gate = tl.load(x + gates, mask).to(tl.float32)
    value = tl.load(x + gates + WIDTH, mask).to(tl.float32)
    d_result = tl.load(d_out + rows * WIDTH + columns, mask).to(tl.float32)
    opening, slope = sigmoid(bent(gate, 1, GELU)), bent(gate, 3, GELU)
    tl.store(d_x + gates, d_result * value * opening * (1 + slope * (1 - opening)), mask)
    tl.store(d_x + gates + WIDTH, d_result * gate * opening, mask)


@triton.jit(do_not_specialize=["count"])
def _rotate(
    x: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token, and WIDTH is half of a head."""
    rows, columns, mask = _locate(tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
    tokens = rows // HEADS
    source = x + tokens * token_stride + rows % HEADS * head_stride + columns
    low, high = tl.load(source, mask).to(tl.float32), tl.load(source + WIDTH, mask).to(tl.float32)
    cosine = tl.load(cos + tokens * WIDTH + columns, mask)
    sine = tl.load(sin + tokens * WIDTH + columns, mask)
    target = out + rows * (2 * WIDTH) + columns
    tl.store(target, low * cosine - high * sine, mask)
    tl.store(target + WIDTH, high * cosine + low * sine, mask)
