"""RMSNorm, SwiGLU and RoPE. All inputs but RoPE's `x` are contiguous."""

import torch
from torch import Tensor

from megatron_rl.ops.native import launch

_ROWS_IN_CHUNK = 64  # kRowsInChunk in csrc/common.h


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    out, width = torch.empty_like(x), x.shape[-1]
    launch("rms_norm", x, weight, out, x.numel() // width, width, epsilon, offset)
    return out


def rms_norm_backward(
    x: Tensor, weight: Tensor, d_out: Tensor, epsilon: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    rows, width = x.numel() // len(weight), len(weight)
    d_x = torch.empty_like(x)
    d_weights = x.new_zeros((-(-rows // _ROWS_IN_CHUNK), width), dtype=torch.float32)
    launch("rms_norm_backward", x, weight, d_out, d_x, d_weights, rows, width, epsilon, offset)
    return d_x, d_weights.sum(dim=0).to(weight.dtype)


def swiglu(x: Tensor, gelu: bool = False) -> Tensor:
    width = x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], width))
    launch("swiglu", x, out, out.numel() // width, width, gelu)
    return out


def swiglu_backward(x: Tensor, d_out: Tensor, gelu: bool = False) -> Tensor:
    d_x, width = torch.empty_like(x), d_out.shape[-1]
    launch("swiglu_backward", x, d_out, d_x, d_out.numel() // width, width, gelu)
    return d_x


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x if x.stride(2) == 1 else x.contiguous()
    tokens, heads, dim = x.shape
    out = x.new_empty(x.shape)
    launch("rotate", x, cos, sin, out, tokens, heads, dim // 2, *x.stride()[:2])
    return out
