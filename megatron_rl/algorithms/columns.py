"""The columns that training adds to those of a record, and what a loss makes of them."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

SAMPLE_ID = "sample_id"  # A sample's tokens are adjacent, and share it.
ADVANTAGE = "advantage"
WEIGHT = "weight"  # The token's share of the update, and so one over its denominator.
OLD = "old_log_prob"  # The trainer's, before the step's first update.
REFERENCE = "reference_log_prob"
TEACHER = "teacher_log_prob"


class Mean(NamedTuple):
    """Both parts add up over micro-batches and ranks. A size of 0 leaves the metric out."""

    total: Tensor
    size: Tensor | int


class LossOutput(NamedTuple):
    """`terms` are parts of a loss. They add up over an update, and are averaged over updates."""

    loss: Tensor
    terms: dict[str, Tensor]
    means: dict[str, Mean]


class Loss(Protocol):
    @property
    def columns(self) -> tuple[str, ...]:
        """The names of those that it needs."""

    def __call__(
        self, log_probs: Tensor, entropy: Tensor, columns: Mapping[str, Tensor]
    ) -> LossOutput:
        """Every tensor has an entry for each trained token of a micro-batch."""
