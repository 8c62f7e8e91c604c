"""Products with a weight that stays as it is, on a CPU in bf16.

torch's own would repack the weight at every call, which is a third of a decode step.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from megatron_rl.ops.native import cpu_kernels, launch
from megatron_rl.runtime.device import can_prepack_bf16

_THIN_ROWS = 128


def frozen_linear(weight: Tensor) -> Callable[[Tensor], Tensor] | None:
    """None where there is nothing faster than torch's."""
    if not (weight.is_cpu and weight.dtype == torch.bfloat16):
        return None
    outputs, width = weight.shape
    if has_thin_linear() and outputs % 8 == width % 2 == 0 and weight.is_contiguous():
        return partial(_thin, weight)
    if can_prepack_bf16():
        return partial(_prepacked, torch.ops.mkldnn._reorder_linear_weight(weight, 32), outputs)
    return None


@cache
def has_thin_linear() -> bool:
    library = cpu_kernels().library
    return bool(library and library.has_thin_linear())


def _thin(weight: Tensor, x: Tensor) -> Tensor:
    (outputs, width), rows = weight.shape, x.shape[:-1].numel()
    if rows > _THIN_ROWS:
        # Flat, since torch would take some strides for a batch, and copy the weight for each row.
        return (x.reshape(rows, width) @ weight.t()).view(*x.shape[:-1], outputs)
    out = x.new_empty((*x.shape[:-1], outputs))
    launch("thin_linear", x.contiguous(), weight, out, rows, width, outputs)
    return out


def _prepacked(packed: Tensor, outputs: int, x: Tensor) -> Tensor:
    if not x.numel():  # An expert that got no token.
        return x.new_empty((*x.shape[:-1], outputs))
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")
