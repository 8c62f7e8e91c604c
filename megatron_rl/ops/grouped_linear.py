"""A linear layer in which each run of rows has a weight of its own, as a mixture's experts do."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from megatron_rl.ops.linear import multiply
from megatron_rl.ops.selector import kernels_for


def grouped_linear(x: Tensor, weights: Sequence[Tensor], bounds: Tensor) -> Tensor:
    """Multiplies the rows of `x` from `bounds[g]` to `bounds[g + 1]` by `weights[g]^T`.

    `bounds` is int64 on the device, and rises from 0 to `len(x)`. Each weight is a contiguous
    [outputs, inputs]. A vector counts as one column, so a column of ones selects a bias.

    Where the weights have a `main_grad`, as under Megatron's DDP, backward adds to that directly.
    """
    if len(bounds) != len(weights) + 1:
        raise ValueError(f"{len(weights)} weights need one more bound, not {len(bounds)}.")
    shape = weights[0].shape
    if shape.numel() != shape[0] * x.shape[1]:
        raise ValueError(f"Weights of {tuple(shape)} do not take {x.shape[1]} inputs.")
    _check_alike(weights, shape, x.dtype, x.device)
    return _GroupedLinear.apply(x.contiguous(), bounds, *weights)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bounds: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:]) else None, bounds)
        ctx.weights = weights  # A saved tensor may come back without its `main_grad`.
        return _product(x, weights, bounds, transposed=True)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, bounds), weights, d_out = ctx.saved_tensors, ctx.weights, d_out.contiguous()
        needs_d_x = ctx.needs_input_grad[0]
        d_x = _product(d_out, weights, bounds, transposed=False) if needs_d_x else None
        if x is None:
            return d_x, None, *[None] * len(weights)
        return d_x, None, *_weight_gradients(d_out, x, weights, bounds)


def _weight_gradients(
    d_out: Tensor, x: Tensor, weights: Sequence[Any], bounds: Tensor
) -> Sequence[Tensor]:
    shape = weights[0].shape
    if not all(hasattr(weight, "main_grad") for weight in weights):
        gradients = x.new_zeros((len(weights), *shape)).unbind()
        _add_outer_products(gradients, d_out, x, bounds)
        return gradients
    totals = [weight.main_grad for weight in weights]
    _check_alike(totals, shape, totals[0].dtype, x.device)
    _add_outer_products(totals, d_out, x, bounds)
    for weight in weights:
        weight.grad_added_to_main_grad = True
    # To overlap its reduction, DDP insists on a gradient, which it then drops unread. Autograd
    # would copy a tensor that it got twice, but takes an alias as it is.
    unread = x.new_empty(shape)
    return [unread.detach() for _ in weights]


def _product(x: Tensor, weights: Sequence[Tensor], bounds: Tensor, *, transposed: bool) -> Tensor:
    height = len(weights[0])
    out = x.new_empty((len(x), height if transposed else weights[0].numel() // height))
    if kernels := kernels_for("grouped_linear", x):
        kernels.product(out, x, weights, bounds, transposed=transposed)
        return out
    for matrix, rows in _groups(weights, bounds):
        multiply(x[rows], matrix.t() if transposed else matrix, out[rows])
    return out


def _add_outer_products(totals: Sequence[Tensor], d_out: Tensor, x: Tensor, bounds: Tensor) -> None:
    if kernels := kernels_for("grouped_linear", x):
        kernels.add_outer_products(totals, d_out, x, bounds)
        return
    for total, rows in _groups(totals, bounds):
        total += multiply(d_out[rows].t(), x[rows])


def _groups(tensors: Sequence[Tensor], bounds: Tensor) -> Iterator[tuple[Tensor, slice]]:
    """Yields the matrix and the rows of each group that has any."""
    for tensor, (start, end) in zip(tensors, pairwise(bounds.tolist()), strict=True):
        if start < end:
            yield tensor.view(len(tensor), -1), slice(start, end)


def _check_alike(
    tensors: Sequence[Tensor], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> None:
    """The kernels see only addresses, and would read past a tensor that is unlike the rest."""
    for number, own in enumerate(tensors):
        if (own.shape, own.dtype, own.device) != (shape, dtype, device) or not own.is_contiguous():
            raise ValueError(
                f"Group {number} needs a contiguous {dtype} tensor of {tuple(shape)} on {device}."
            )
