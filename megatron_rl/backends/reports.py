"""Adds up what the losses of an update report."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from megatron_rl.algorithms.columns import LossOutput, Mean


@dataclass(frozen=True)
class Report:
    """A `LossOutput` in plain numbers. `totals` and `sizes` are the two parts of its means."""

    terms: dict[str, float] = field(default_factory=dict)
    totals: dict[str, float] = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, output: LossOutput) -> "Report":
        """It waits for the device, so call it after the whole pass."""
        return cls(
            {name: float(value) for name, value in {"loss": output.loss, **output.terms}.items()},
            {name: float(mean.total) for name, mean in output.means.items()},
            {name: float(mean.size) for name, mean in output.means.items()},
        )

    @classmethod
    def sum(cls, reports: Iterable["Report"]) -> "Report":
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
