"""Products on a CPU. torch's repack the weight at every call, which is a third of a decode step."""

from abc import ABC, abstractmethod
from ctypes import addressof, c_void_p
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from megatron_rl.ops.linear import FrozenLinear
from megatron_rl.ops.native import cpu_kernels, launch, run_as_one_call
from megatron_rl.runtime.device import can_prepack_bf16

_LANES = 16  # kLanes in csrc/tiles.h
_DECODE_ROWS = 128  # With more rows, packing the weight is a small part of a product.


def frozen_linear(weight: Tensor) -> FrozenLinear | None:
    outputs, width = weight.shape
    if weight.dtype == torch.float32:
        return _PackedFloats() if _ask("has_wide_vectors") and weight.is_contiguous() else None
    if _ask("has_thin_linear") and outputs % 8 == width % 2 == 0 and weight.is_contiguous():
        return _ThinBFloats()
    return _PackedBFloats() if can_prepack_bf16() else None


def beats_mkl() -> bool:
    """MKL is a little faster than `product` on Intel's processors, and not tuned for others'."""
    return _ask("has_wide_vectors") and not _ask("is_intel")


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiplies fp32 matrices of any strides. A row's bits do not depend on the other rows."""
    out = a.new_empty((len(a), b.shape[1])) if out is None else out
    if not (out.numel() and len(b)):
        return out.zero_()
    launch("product", a, b, out, *a.shape, b.shape[1], *a.stride(), *b.stride())
    return out


@cache
def _ask(question: str) -> Any:
    return getattr(cpu_kernels().library, question)()


class PackedLowRank:
    def __init__(self, down: Tensor, up: Tensor) -> None:
        self._down, self._up = (
            factor.new_zeros(factor.shape[1], -(-len(factor) // _LANES) * _LANES)
            for factor in (down, up)
        )

    def prepare(self, down: Tensor, up: Tensor) -> None:
        self._down[:, : len(down)], self._up[:, : len(up)] = down.t(), up.t()

    def __call__(self, out: Tensor, x: Tensor) -> None:
        """`out` is contiguous, and both have the factors' dtype."""
        flat = x.reshape(-1, x.shape[-1]).contiguous()
        sizes = *flat.shape, len(self._up), out.shape[-1]
        launch("add_low_rank", flat, self._down, self._up, out, *sizes)


class _PackedLinear(ABC):
    def prepare(self, weight: Tensor) -> None:
        self._weight, self._packed = weight, self._pack(weight)

    def release(self) -> None:
        del self._packed

    def __call__(self, x: Tensor) -> Tensor:
        # Flat, since torch would take some strides for a batch, and copy the weight for each row.
        flat = x.reshape(-1, x.shape[-1]).contiguous()
        out = x.new_empty((len(flat), len(self._weight)))
        if len(flat):  # An expert may have got no token.
            self._run(flat, out)
        return out.view(*x.shape[:-1], len(self._weight))

    def _run(self, x: Tensor, out: Tensor) -> None:
        """The call finds the packed weight only as it runs, so a tape does not hold on to that."""
        run_as_one_call(partial(self._multiply, x, out))

    @abstractmethod
    def _pack(self, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def _multiply(self, x: Tensor, out: Tensor) -> None: ...


class _PackedFloats(_PackedLinear):
    """The kernel finds the packed weight through an address, so a tape can keep its own call."""

    def __init__(self) -> None:
        self._address = (c_void_p * 1)()

    def _pack(self, weight: Tensor) -> Tensor:
        panel = _ask("panel_width")
        packed = weight.new_empty((-(-len(weight) // panel), weight.shape[1], panel))
        launch("pack_weight", weight, packed, *weight.shape)
        self._address[0] = packed.data_ptr()
        return packed

    def release(self) -> None:
        super().release()
        self._address[0] = None

    def _multiply(self, x: Tensor, out: Tensor) -> None:
        _, depth, _ = self._packed.shape  # After `release` this raises, where C++ would crash.
        if len(x) > _DECODE_ROWS:
            product(x, self._weight.t(), out)
        else:
            launch("packed_linear", x, addressof(self._address), out, len(x), depth, out.shape[1])

    _run = _multiply


class _PackedBFloats(_PackedLinear):
    def _pack(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight, 32)

    def _multiply(self, x: Tensor, out: Tensor) -> None:
        out.copy_(torch.ops.mkldnn._linear_pointwise.default(x, self._packed, None, "none", [], ""))


class _ThinBFloats(_PackedLinear):
    """With AVX-512 BF16, the kernel reads the weight as it is stored."""

    def _pack(self, weight: Tensor) -> Tensor:
        return weight

    def _multiply(self, x: Tensor, out: Tensor) -> None:
        launch("thin_linear", x, self._weight, out, *x.shape, out.shape[1])

    _run = _multiply  # The weight never moves, so a tape can keep the kernel's own call.


def by_head(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies each head by its own weight, batch-invariantly and in fp32."""
    out = x.new_empty((len(weight), len(x), weight.shape[1]))
    for head in range(len(weight)):
        product(x[:, head], weight[head].t(), out[head])
    return out.transpose(0, 1).to(dtype)
