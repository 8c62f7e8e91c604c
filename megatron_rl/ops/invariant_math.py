"""Replaces those of torch's CPU functions whose results depend on a tensor's size or layout.

torch's activations compute the last few elements of a tensor by another formula than the rest.
Its `exp` and `log1p` do not, so generation builds the activations from them.
"""

import torch
from torch import Tensor
from torch.nn import functional

from megatron_rl.ops.invariant_linear import is_batch_invariant


def sigmoid(x: Tensor) -> Tensor:
    if not (x.is_cpu and is_batch_invariant()):
        return torch.sigmoid(x)
    return (1 / (1 + (-x.float()).exp())).to(x.dtype)


def silu(x: Tensor) -> Tensor:
    if not (x.is_cpu and is_batch_invariant()):
        return functional.silu(x)
    return (x * sigmoid(x.float())).to(x.dtype)


def softplus(x: Tensor) -> Tensor:
    if not (x.is_cpu and is_batch_invariant()):
        return functional.softplus(x)
    return x.clamp(min=0) + (-x.abs()).exp().log1p()


def accurate_norm(tensor: Tensor) -> Tensor:
    """torch's CPU norm sums in one fp32 run, which makes a gradient's norm depend on its layout."""
    flat = tensor.flatten()
    whole = len(flat) // 1024 * 1024
    rows = torch.cat([flat[:whole].view(-1, 1024).norm(dim=1), flat[whole:]])
    return rows.double().norm().to(tensor.dtype)
