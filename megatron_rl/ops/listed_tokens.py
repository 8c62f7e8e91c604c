"""The share of a block of logits in the log-probabilities of the tokens that a sampler kept."""

from functools import cached_property

import torch
from torch import Tensor

from megatron_rl.record import FAR


class ListedTokens:
    """`ids` [rows, count] is filled up with -1. With `floors` [rows], a token that is not listed
    was kept too if its logit reaches its row's floor.

    A row's *slots* are its target and then its listed tokens, and its *rest* is all else that was
    kept. Methods take one block [rows, width], whose first column is the token `first`.
    """

    def __init__(self, targets: Tensor, ids: Tensor, floors: Tensor | None) -> None:
        self.slots, self.floors = torch.cat([targets[:, None], ids], dim=1), floors

    def slot_logits(self, logits: Tensor, first: int) -> Tensor:
        """Returns fp32 [rows, slots], with 0 for a token of another block."""
        columns, is_here = self._columns(self.slots, logits, first)
        return torch.where(is_here, logits.gather(1, columns), 0).float()

    def rest_log_mass(self, logits: Tensor, first: int, scale: float) -> Tensor:
        """Returns fp32 [rows]."""
        masses = logits.new_full((len(logits),), -torch.inf, dtype=torch.float32)
        if len(rows := self._rows_with_rest):
            masses[rows] = self._rest(logits, first, scale).logsumexp(dim=1)
        return masses

    def rest_gradient(
        self, logits: Tensor, first: int, scale: float, log_mass: Tensor, d_log_mass: Tensor
    ) -> Tensor | None:
        """Takes the whole rest's mass, and returns the gradient of the rows that have any."""
        if not len(rows := self._rows_with_rest):
            return None
        shift = log_mass[rows, None].nan_to_num(neginf=0)
        return (
            self._rest(logits, first, scale).sub_(shift).exp_().mul_(d_log_mass[rows, None] * scale)
        )

    def add_gradients(
        self, d_logits: Tensor, first: int, d_slots: Tensor, d_rest: Tensor | None
    ) -> None:
        columns, is_here = self._columns(self.slots, d_logits, first)
        d_logits.scatter_add_(1, columns, (d_slots * is_here).to(d_logits.dtype))
        if d_rest is not None:
            d_logits[self._rows_with_rest] += d_rest.to(d_logits.dtype)

    def kept_log_probs(self, slots: Tensor, rest: Tensor) -> Tensor:
        """Takes log-probabilities, and normalises the target's. That always counts as kept."""
        is_other = (self.slots >= 0) & (self.slots != self.slots[:, :1])
        others = slots.masked_fill(~is_other, -torch.inf)
        return slots[:, 0] - torch.column_stack([slots[:, 0], others, rest]).logsumexp(dim=1)

    @cached_property
    def _rows_with_rest(self) -> Tensor:
        """Few rows keep more than is listed, so picking them out is worth a wait for the device."""
        if self.floors is None:
            return self.slots.new_empty(0)
        return (self.floors < FAR).nonzero()[:, 0]

    def _rest(self, logits: Tensor, first: int, scale: float) -> Tensor:
        assert self.floors is not None
        rows, width = self._rows_with_rest, logits.shape[1]
        own = logits[rows].float()
        columns, is_here = self._columns(self.slots[rows], logits, first)
        is_slot = own.new_zeros((len(rows), width + 1), dtype=torch.bool)
        is_slot.scatter_(1, torch.where(is_here, columns, width), True)
        is_out = is_slot[:, :width] | (own < self.floors[rows, None])
        return own.mul_(scale).masked_fill_(is_out, -torch.inf)

    @staticmethod
    def _columns(ids: Tensor, logits: Tensor, first: int) -> tuple[Tensor, Tensor]:
        columns = (ids - first).clamp(0, logits.shape[1] - 1)
        return columns, columns == ids - first
