"""The columns that training adds to those of a record, and what a loss reports from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

SAMPLE_ID = "sample_id"  # A sample's tokens are adjacent, and share it.
ADVANTAGE = "advantage"
WEIGHT = "weight"  # The token's share of the update, and so one over its denominator.
OLD = "old_log_prob"  # The trainer's, before the step's first update.
REFERENCE = "reference_log_prob"
IS_FRESH = "is_fresh"  # Whether the weights that the step starts from sampled the token.
TEACHER = "teacher_log_prob"
OLD_KEPT = "old_kept_log_prob"
OLD_VALUE = "old_value"
VALUE_TARGET = "value_target"

# The outputs of a forward pass, which have a gradient.
LOG_PROB = "log_prob"
ENTROPY = "entropy"
KEPT_LOG_PROB = "kept_log_prob"  # Normalised over the tokens that the sampler kept.
LISTED_LOG_PROBS = "listed_log_probs"  # Of the tokens that the sampler listed, and 0 for a -1.
VALUE = "value"  # A critic's only one.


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
        """The names of the columns that this loss reads, beside the model's outputs."""

    def __call__(self, columns: Mapping[str, Tensor]) -> LossOutput:
        """Every tensor has an entry for each trained token of a micro-batch."""


@dataclass(frozen=True)
class LossReport:
    """A `LossOutput` in plain numbers. `totals` and `sizes` are the two parts of its means."""

    terms: dict[str, float] = field(default_factory=dict)
    totals: dict[str, float] = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, output: LossOutput) -> "LossReport":
        """It waits for the device, so call it after the whole pass."""
        return cls(
            {name: float(value) for name, value in {"loss": output.loss, **output.terms}.items()},
            {name: float(mean.total) for name, mean in output.means.items()},
            {name: float(mean.size) for name, mean in output.means.items()},
        )

    @classmethod
    def sum(cls, reports: Iterable["LossReport"]) -> "LossReport":
        sums: list[dict[str, float]] = [{}, {}, {}]
        for report in reports:
            for total, part in zip(sums, vars(report).values(), strict=True):
                total |= {name: total.get(name, 0.0) + value for name, value in part.items()}
        return cls(*sums)

    def means(self) -> dict[str, float]:
        return {name: self.totals[name] / size for name, size in self.sizes.items() if size}


def detached(output: LossOutput) -> LossOutput:
    """Returns the values without the graph, which would keep a micro-batch's tensors alive."""
    return LossOutput(
        output.loss.detach().clone(),  # Megatron's schedule may scale or free the loss in place.
        {name: term.detach() for name, term in output.terms.items()},
        {name: Mean(mean.total.detach(), mean.size) for name, mean in output.means.items()},
    )
