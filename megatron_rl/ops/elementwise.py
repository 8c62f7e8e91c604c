"""Functions that give an element the same bits wherever it lies in its tensor.

On a CPU, torch's own compute the last few elements of a tensor by another formula than the rest.
Its `exp` and `log1p` do not, so generation builds these from them.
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
