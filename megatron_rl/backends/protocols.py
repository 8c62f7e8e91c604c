"""What a run needs from a backend. Every method is collective over the ranks that have the part."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from megatron_rl.algorithms.columns import Loss, LossReport
from megatron_rl.batch.packing import MicroBatchPlan, Packing
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.models.stored.precision import DEFAULT_PRECISION, Precision
from megatron_rl.rollout.generator import GeneratorWeights
from megatron_rl.rollout.mixin import RolloutMixin
from megatron_rl.runtime.ranks import Ranks

BASE, CRITIC = "base", "critic"
Work = Sequence[tuple[MicroBatchPlan, Loss]]
# Returns the named outputs for all the plans' trained tokens, or none on a rank without a loss.
TokenScorer = Callable[[Sequence[MicroBatchPlan], Sequence[str]], dict[str, Tensor]]
TensorShapes = Mapping[str, tuple[torch.Size, torch.dtype]]


@dataclass(frozen=True)
class UpdateResult:
    report: LossReport  # Over all micro-batches and replicas.
    grad_norm: float  # Before clipping.
    lr: float


class Trainer(Protocol):
    device: torch.device
    dtype: torch.dtype
    replicas: Ranks
    packing: Packing
    scorers: dict[str, TokenScorer]  # By the column that each fills.
    before_change: Callable[[], None]  # An update calls it before it changes any saved state.

    def gradient_norm(self, work: Work) -> float:
        """Returns the norm that `update` would report, and changes nothing."""

    def update(self, work: Work) -> UpdateResult:
        """Takes one optimizer step on the sum of the losses over micro-batches and replicas.

        If the gradient's norm is not finite, it changes nothing.
        """

    def take_flops(self) -> float | None:
        """Returns a rank's mean FLOPs since the last call, or None if they are not counted."""

    def end_step(self) -> None:
        """Moves the learning-rate schedule, and leaves the weights whole on every rank."""

    def has_finite_weights(self) -> bool:
        """Returns whether all ranks' weights are finite. A finite gradient does not ensure it."""

    def hf_tensors(self, precision: Precision = DEFAULT_PRECISION) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights on rank 0 alone, under their Hugging Face names.

        An adapter is merged into them.
        """

    def adapter_tensors(self, ranks: Ranks | None = None) -> dict[str, Tensor]:
        """Returns the adapter in PEFT's form, on rank 0 alone. A save has `ranks` of its own."""

    def weights_fingerprint(self) -> str:
        """Returns a digest that is the same in every layout. It leaves an adapter out."""

    def describe(self, ranks: Ranks) -> dict[str, Any]:
        """Returns all the state but the tensors, in JSON's types."""

    def keep_rng(self) -> None:
        """Makes later saves store the current random states, whatever is drawn meanwhile."""

    def prepare_save(self, folder: Path, ranks: Ranks, *, copy: bool) -> Callable[[], None]:
        """Returns the call that writes the tensors. With `copy`, training may go on meanwhile."""

    def load(self, folder: Path, description: Mapping[str, Any], *, with_optimizer: bool) -> None:
        """Restores the state from a checkpoint of any layout."""


class PolicyStream(Protocol):
    """The trained model, for a generator of another library's. Both roles make each call."""

    @property
    def shapes(self) -> TensorShapes:
        """Those of all the tensors, under the names that the model's own folder has."""

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields each whole, with any adapter merged, on every rank that generates."""

    def score(self, batch: TokenBatch, temperature: float) -> Tensor | None:
        """Returns the trained tokens' log-probabilities, on at least one rank."""


@dataclass(kw_only=True)
class Actor(RolloutMixin):
    """A rank's model, trainer and generator. Those of a role that it does not play are None."""

    model: Any  # The one that is trained.
    trainer: Trainer | None
    critic: Trainer | None = None
    generator: Any = None
    generator_weights: GeneratorWeights | None = None
    stream: PolicyStream | None = None  # In place of a generator, which vLLM is then to be.
    # Frees device memory for the time of a rollout.
    making_room: Callable[[], AbstractContextManager[None]] = nullcontext
    notes: Sequence[str] = ()  # What loading the weights has shown.
    # Of the frozen models, by the column that each fills. An adapter's base is under BASE, and
    # the critic's first weights are under CRITIC.
    fingerprints: Mapping[str, str] = field(default_factory=dict)
