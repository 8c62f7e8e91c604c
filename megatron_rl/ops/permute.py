"""Sorts copies of tokens by expert, and sums them back. Each is the other's transpose.

Both only gather, so no sum depends on the order in which a GPU's threads arrive.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_rl.ops.selector import kernels_for


class Permutation(NamedTuple):
    """A copy is numbered `token * copies + choice`."""

    order: Tensor  # [rows]: the copy in each sorted row.
    places: Tensor  # [tokens, copies]: the row of each copy.

    def of_copies(self) -> "Permutation":
        """Returns the same order, for values that differ between a token's copies."""
        return Permutation(self.order, self.places.view(-1, 1))


def sort_by_group(groups: Tensor, count: int) -> tuple[Permutation, Tensor]:
    """`groups` is [tokens, copies], in `range(count)`. Nothing is read back to the host.

    Also returns the bounds, [count + 1]: group g has the rows from `bounds[g]` to `bounds[g + 1]`.
    """
    in_order, order = groups.flatten().sort(stable=True)
    bounds = torch.searchsorted(in_order, torch.arange(count + 1, device=groups.device))
    return Permutation(order, order.argsort().view_as(groups)), bounds


def permute(tokens: Tensor, permutation: Permutation) -> Tensor:
    """From [tokens, width] to [rows, width]."""
    return _Permute.apply(tokens, *permutation)


def unpermute(rows: Tensor, permutation: Permutation) -> Tensor:
    """Sums each token's rows in fp32, from its first copy to its last, and rounds once."""
    return _Unpermute.apply(rows, *permutation)


def _copy_tokens(tokens: Tensor, order: Tensor, copies: int) -> Tensor:
    return tokens.index_select(0, order // copies if copies > 1 else order)


def _sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    if kernels := kernels_for("permute", rows):
        return kernels.sum_rows(rows.contiguous(), places)
    first, *others = places.unbind(1)
    total = rows.index_select(0, first).to(torch.promote_types(rows.dtype, torch.float32))
    for place in others:
        total += rows.index_select(0, place)
    return total.to(rows.dtype)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _copy_tokens(tokens, order, places.shape[1])

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(d_rows, *ctx.saved_tensors), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        ctx.copies = places.shape[1]
        return _sum_rows(rows, places)

    @staticmethod
    def backward(ctx: Any, d_tokens: Tensor) -> tuple[Tensor, None, None]:
        return _copy_tokens(d_tokens, ctx.saved_tensors[0], ctx.copies), None, None
