"""Matrix products where torch's are slow, which is only ever on a CPU."""

from typing import Any, Protocol

import torch
from torch import Tensor

from megatron_rl.ops.selector import kernels_for


class FrozenLinear(Protocol):
    """Multiplies by a weight that stays as it is from `prepare` until `release`.

    A recorded call stays valid after the same weight was released and prepared again.
    """

    def prepare(self, weight: Tensor) -> None: ...

    def release(self) -> None: ...

    def __call__(self, x: Tensor) -> Tensor: ...


def frozen_linear(weight: Tensor) -> FrozenLinear | None:
    """Returns None where nothing is faster than torch's product."""
    kernels = kernels_for("linear", weight)
    return kernels.frozen_linear(weight) if kernels else None


class FrozenLowRank(Protocol):
    """Adds x down^T up^T to `out` in place. A recorded call stays valid after a new `prepare`."""

    def prepare(self, down: Tensor, up: Tensor) -> None: ...

    def __call__(self, out: Tensor, x: Tensor) -> None: ...


def frozen_low_rank(down: Tensor, up: Tensor) -> FrozenLowRank | None:
    """Returns None where nothing is faster than torch's two products."""
    kernels = kernels_for("linear", down)
    return kernels.PackedLowRank(down, up) if kernels else None


def has_faster_product(tensor: Tensor) -> bool:
    kernels = kernels_for("linear", tensor)
    return bool(kernels) and tensor.dtype == torch.float32 and kernels.beats_mkl()


def multiply(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Returns the product of two matrices, in the contiguous `out` if that is given."""
    if has_faster_product(a):
        return kernels_for("linear", a).product(a, b, out)
    return torch.mm(a, b, out=out)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Computes x weight^T, and its gradients, with `multiply`."""
    flat = _Linear.apply(x.reshape(-1, x.shape[-1]), weight)
    return flat.view(*x.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return multiply(x, weight.t())

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return multiply(d_out, weight), None if x is None else multiply(d_out.t(), x)
