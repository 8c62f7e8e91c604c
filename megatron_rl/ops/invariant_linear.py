"""Matrix products in which a row's bits do not depend on the other rows.

cuBLAS, MKL and oneDNN choose the order of a sum by the size of the batch. These kernels always go
through the depth from start to end. They serve generation alone, and have no gradient.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn.functional import linear

from megatron_rl.ops.selector import Implementation, implementation, kernels_for

_IS_ON = ContextVar("is_batch_invariant", default=False)


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Inside, each op that has the choice gives a token the same bits in any batch."""
    token = _IS_ON.set(True)
    try:
        yield
    finally:
        _IS_ON.reset(token)


def is_batch_invariant() -> bool:
    return _IS_ON.get()


def product_problem(device: torch.device, dtype: torch.dtype) -> str:
    """Returns why `invariant_linear` cannot run here, if it cannot."""
    chosen = implementation("invariant_linear", device, dtype)
    if chosen == Implementation.REFERENCE:
        return "torch's products run in place of our kernels"
    is_ours = chosen == Implementation.TRITON or dtype == torch.float32
    return "" if is_ours else "a CPU multiplies bf16 with a library"


def invariant_linear(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns x weight^T in `dtype`, or else in that of both inputs. They may have any strides.

    With a weight [heads, outputs, inputs] for each head, `x` is [tokens, heads, inputs].
    """
    multiply, dtype = kernels_for("invariant_linear", x).by_head, dtype or x.dtype
    if weight.dim() == 3:
        return multiply(x, weight, dtype)
    out = multiply(x.reshape(-1, 1, x.shape[-1]), weight[None], dtype)
    return out.view(*x.shape[:-1], len(weight))


def project(x: Tensor, weight: Tensor) -> Tensor:
    """Runs `invariant_linear` inside `batch_invariant`, and torch's product elsewhere."""
    if is_batch_invariant():
        return invariant_linear(x, weight)
    if weight.dim() == 3:
        return torch.bmm(x.transpose(0, 1), weight.mT).transpose(0, 1)
    return linear(x, weight)


class InvariantLinear:
    """A `FrozenLinear` that reads the weight where it lies."""

    def prepare(self, weight: Tensor) -> None:
        self._weight = weight

    def release(self) -> None:
        del self._weight

    def __call__(self, x: Tensor) -> Tensor:
        return invariant_linear(x, self._weight)
