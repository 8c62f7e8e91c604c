"""RMSNorm, SwiGLU and RoPE. torch makes several passes and fp32 copies of each."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from megatron_rl.ops.selector import kernels_for


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    kernels = kernels_for("rowwise", x)
    if kernels is None or weight.dtype != x.dtype:
        return functional.rms_norm(x, weight.shape, weight, epsilon)
    if not torch.is_grad_enabled():
        return kernels.rms_norm(x.contiguous(), weight, epsilon)
    return _RMSNorm.apply(kernels, x.contiguous(), weight, epsilon)


def swiglu(x: Tensor) -> Tensor:
    """The last axis holds the gate, then the value."""
    kernels = kernels_for("rowwise", x)
    if kernels is None:
        gate, value = x.chunk(2, dim=-1)
        return functional.silu(gate) * value
    if not torch.is_grad_enabled():
        return kernels.swiglu(x.contiguous())
    return _SwiGLU.apply(kernels, x.contiguous())


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE to [tokens, heads, dim], by contiguous fp32 [tokens, dim / 2].

    It needs the kernels. The reference is Megatron's own RoPE, which the model runs without them.
    """
    kernels = kernels_for("rowwise", x)
    if not torch.is_grad_enabled():
        return kernels.rotate(x, cos, sin)
    return _Rotate.apply(kernels, x, cos, sin)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.kernels, ctx.epsilon = kernels, epsilon
        return kernels.rms_norm(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.kernels.rms_norm_backward(*ctx.saved_tensors, d_out.contiguous(), ctx.epsilon)
        return None, *grads, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kernels = kernels
        return kernels.swiglu(x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, Tensor]:
        return None, ctx.kernels.swiglu_backward(*ctx.saved_tensors, d_out.contiguous())


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.kernels = kernels
        return kernels.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, ctx.kernels.rotate(d_out, cos, -sin), None, None
