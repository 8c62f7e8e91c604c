"""RMSNorm, SwiGLU and RoPE. torch makes several passes and fp32 copies of each."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from megatron_rl.ops.selector import kernels_for


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    """Multiplies by `offset + weight`, which is added in fp32."""
    kernels = kernels_for("rowwise", x)
    if kernels is None or weight.dtype != x.dtype:
        if not offset:
            return functional.rms_norm(x, weight.shape, weight, epsilon)
        wide = torch.promote_types(x.dtype, torch.float32)
        gain = offset + weight.to(wide)
        return functional.rms_norm(x.to(wide), weight.shape, gain, epsilon).to(x.dtype)
    if not torch.is_grad_enabled():
        return kernels.rms_norm(x.contiguous(), weight, epsilon, offset)
    return _RMSNormFunction.apply(kernels, x.contiguous(), weight, (epsilon, offset))


def swiglu(x: Tensor, gelu: bool = False) -> Tensor:
    """The last axis holds the gate, then the value. With `gelu` it is GeGLU, in its tanh form."""
    kernels = kernels_for("rowwise", x)
    if kernels is None:
        gate, value = x.chunk(2, dim=-1)
        return (
            functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)
        ) * value
    if not torch.is_grad_enabled():
        return kernels.swiglu(x.contiguous(), gelu)
    return _SwiGLUFunction.apply(kernels, x.contiguous(), gelu)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE to [tokens, heads, dim], by contiguous fp32 [tokens, half].

    It turns the first `2 * half` dimensions of each head, and leaves the others as they are.
    """
    turned = 2 * cos.shape[-1]
    if turned < x.shape[-1]:
        return torch.cat([rotate(x[..., :turned], cos, sin), x[..., turned:]], dim=-1)
    kernels = kernels_for("rowwise", x)
    if kernels is None:
        (first, second), cos, sin = x.chunk(2, dim=-1), cos[:, None], sin[:, None]
        halves = [first * cos - second * sin, second * cos + first * sin]
        return torch.cat(halves, dim=-1).to(x.dtype)
    if not torch.is_grad_enabled():
        return kernels.rotate(x, cos, sin)
    return _RotateFunction.apply(kernels, x, cos, sin)


class _RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Any, x: Tensor, weight: Tensor, settings: tuple[float, ...]
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.kernels, ctx.settings = kernels, settings
        return kernels.rms_norm(x, weight, *settings)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.kernels.rms_norm_backward(*ctx.saved_tensors, d_out.contiguous(), *ctx.settings)
        return None, *grads, None


class _SwiGLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, x: Tensor, gelu: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kernels, ctx.gelu = kernels, gelu
        return kernels.swiglu(x, gelu)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, Tensor, None]:
        d_x = ctx.kernels.swiglu_backward(*ctx.saved_tensors, d_out.contiguous(), ctx.gelu)
        return None, d_x, None


class _RotateFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.kernels = kernels
        return kernels.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, ctx.kernels.rotate(d_out, cos, -sin), None, None
