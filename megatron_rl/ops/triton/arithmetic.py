"""Arithmetic that several kernels share."""

import math

import triton
import triton.language as tl

from megatron_rl.ops.triton.launch import INTERPRETED

_UPCASTS = tl.constexpr(INTERPRETED)
_GELU_SLOPE, _GELU_CUBE = tl.constexpr(math.sqrt(8 / math.pi)), tl.constexpr(0.044715)

# A running maximum starts here and not at -inf, so that subtracting it never gives a NaN.
LOWEST = tl.constexpr(-3e38)


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Returns the fp32 `total + left @ right`. `total` may be None, and fp32 never uses TF32."""
    if _UPCASTS:
        # The interpreter multiplies the bits of bf16 as if they were integers. In fp32, numpy
        # would round a row by its place in the tile, which a GPU does not.
        left, right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        wide = tl.dot(left, right, input_precision="ieee", out_dtype=tl.float64)
        return (wide if total is None else wide + total).to(tl.float32)
    else:
        return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def bent(gate: tl.tensor, CUBES: tl.constexpr, GELU: tl.constexpr) -> tl.tensor:
    """The gate opens by the sigmoid of this. With 3 CUBES, it is the gate times its slope."""
    if GELU:
        gate *= _GELU_SLOPE * (1 + CUBES * _GELU_CUBE * gate * gate)
    return gate


# Triton's own versions of these two are slow on the host, where every launch needs them.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
