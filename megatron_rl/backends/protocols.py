"""What the loop needs from a backend. Every method is collective."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from megatron_rl.batch.packing import MicroBatch, Packing
from megatron_rl.metrics.rollout import EngineCounts
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample, SamplingParams

# From a micro-batch's log-probabilities and entropy to its loss, and to sums for the metrics.
Loss = Callable[[Tensor, Tensor], tuple[Tensor, dict[str, Tensor]]]
Work = Sequence[tuple[MicroBatch, Loss]]


@dataclass(frozen=True)
class UpdateResult:
    sums: dict[str, float]  # Over all micro-batches and replicas.
    grad_norm: float  # Before clipping.
    lr: float


def add_up(reports: Iterable[Mapping[str, float]]) -> dict[str, float]:
    sums: Counter[str] = Counter()
    for report in reports:
        sums.update(report)
    return dict(sums)


class Generator(Protocol):
    """Every rank of the job calls `sync_weights`, and only those that generate call the rest."""

    def sync_weights(self, version: int) -> None:
        """On return, samples come from the trainer's present weights."""

    def generate(self, samples: Sequence[Sample], sampling: SamplingParams) -> list[Sample]:
        """Every rank passes all the samples, and gets them all back in order."""

    def score(self, samples: Sequence[Sample], sampling: SamplingParams) -> list[list[float]]:
        """Likewise, the log-probability of each given response token."""

    def rollout_counts(self) -> EngineCounts:
        """Of the last call of `generate`, over all replicas."""

    # The next four are for an off-policy run, whose generator has weights of its own.

    def own_weights(self) -> dict[str, Tensor]:
        """This rank's, live."""

    def set_version(self, version: int) -> None:
        """For weights that were put there by other means than a sync."""

    def prepare_save(self, folder: Path, ranks: Ranks, *, copy: bool) -> Callable[[], None]: ...

    def load(self, folder: Path) -> None: ...


class Trainer(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def replicas(self) -> Ranks: ...

    @property
    def packing(self) -> Packing: ...

    def log_probs(self, batches: Sequence[MicroBatch]) -> Sequence[Tensor | None]:
        """None on a rank that computes no loss."""

    def reference_log_probs(self, batches: Sequence[MicroBatch]) -> Sequence[Tensor | None]:
        """The same, under the initial weights."""

    def gradient_norm(self, work: Work) -> float:
        """What `update` would report, with nothing changed."""

    def update(self, work: Work) -> UpdateResult:
        """One optimizer step on the sum of the losses over micro-batches and replicas."""

    def take_flops(self) -> float | None:
        """Returns a rank's mean FLOPs since the last call, or None if they are not counted."""

    def end_step(self) -> None:
        """Moves the learning-rate schedule, and leaves the weights whole on every rank."""

    def has_finite_weights(self) -> bool:
        """Whether every rank's are. A finite gradient can still give a broken update."""

    def hf_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights on rank 0 alone, under their Hugging Face names."""

    def weights_fingerprint(self) -> str:
        """The same in every layout."""

    def describe(self) -> dict[str, Any]:
        """The state that is no tensor, in JSON's types."""

    def prepare_save(self, folder: Path, ranks: Ranks, *, copy: bool) -> Callable[[], None]:
        """The call that writes the tensors, over `ranks`. With `copy`, training may go on."""

    def load(self, folder: Path, description: Mapping[str, Any], *, with_optimizer: bool) -> None:
        """From a checkpoint of any layout."""
