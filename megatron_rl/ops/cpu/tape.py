"""Kernels that a tape replays in place of two of torch's ops, with the same bits.

Each function returns the call, or None if the kernel does not take such tensors.
"""

import torch
from torch import Tensor

from megatron_rl.ops.native import KernelCall, cpu_kernels


def add_in_place(sums: Tensor, terms: Tensor | float) -> KernelCall | None:
    if not (isinstance(terms, Tensor) and _are_alike(sums, terms) and terms.is_contiguous()):
        return None
    width = sums.shape[-1]
    return KernelCall.of("add_rows", sums, terms, sums.numel() // width, width)


def copy_to_contiguous(target: Tensor, source: Tensor) -> KernelCall | None:
    if not _are_alike(target, source):
        return None
    run, axes = 1, [axis for axis in zip(source.shape, source.stride(), strict=True) if axis[0] > 1]
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    if len(axes) > 2:
        return None
    (outer, outer_stride), (inner, inner_stride), *_ = *axes, (1, 0), (1, 0)
    in_bytes = [count * source.itemsize for count in (run, outer_stride, inner_stride)]
    return KernelCall.of("copy_rows", target, source, outer, inner, *in_bytes)


def _are_alike(written: Tensor, read: Tensor) -> bool:
    return (
        cpu_kernels().library is not None
        and written.dtype in (torch.float32, torch.bfloat16)
        and (written.dtype, written.shape) == (read.dtype, read.shape)
        and written.numel() > 1
        and written.is_contiguous()
    )
