"""RMSNorm, SwiGLU and RoPE. On a CPU, torch makes several passes and fp32 copies of each."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from megatron_rl.ops.native import has_kernels, launch

_ROWS_IN_CHUNK = 64  # kRowsInChunk in csrc/common.h


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not has_kernels(x) or weight.dtype != x.dtype:
        return functional.rms_norm(x, weight.shape, weight, epsilon)
    run = _RMSNorm.apply if torch.is_grad_enabled() else _rms_norm
    return run(x.contiguous(), weight, epsilon)


def swiglu(x: Tensor) -> Tensor:
    """The last axis holds the gate, then the value."""
    if not has_kernels(x):
        gate, value = x.chunk(2, dim=-1)
        return functional.silu(gate) * value
    run = _SwiGLU.apply if torch.is_grad_enabled() else _swiglu
    return run(x.contiguous())


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on [tokens, heads, dim], by contiguous fp32 [tokens, dim / 2].

    Only where `has_kernels(x)`. Elsewhere, Megatron's own RoPE runs.
    """
    run = _Rotate.apply if torch.is_grad_enabled() else _rotate
    return run(x, cos, sin)


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    out, width = torch.empty_like(x), x.shape[-1]
    launch("rms_norm", x, weight, out, x.numel() // width, width, epsilon)
    return out


def _swiglu(x: Tensor) -> Tensor:
    width = x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], width))
    launch("swiglu", x, out, out.numel() // width, width)
    return out


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x if x.stride(2) == 1 else x.contiguous()
    tokens, heads, dim = x.shape
    out = x.new_empty(x.shape)
    launch("rotate", x, cos, sin, out, tokens, heads, dim // 2, *x.stride()[:2])
    return out


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _rms_norm(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        rows, width = x.numel() // len(weight), len(weight)
        d_x = torch.empty_like(x)
        d_weights = x.new_zeros((-(-rows // _ROWS_IN_CHUNK), width), dtype=torch.float32)
        tensors = (x, weight, d_out.contiguous(), d_x, d_weights)
        launch("rms_norm_backward", *tensors, rows, width, ctx.epsilon)
        return d_x, d_weights.sum(dim=0).to(weight.dtype), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _swiglu(x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        d_x, width = torch.empty_like(x), d_out.shape[-1]
        launch("swiglu_backward", x, d_out.contiguous(), d_x, d_out.numel() // width, width)
        return d_x


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(d_out, cos, -sin), None, None
