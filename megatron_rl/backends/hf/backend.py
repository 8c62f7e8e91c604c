"""The backend's mixin, and a run's actor, whose transformers model trains and generates."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from megatron_rl.algorithms.columns import REFERENCE
from megatron_rl.backends.frozen import CriticOrigin, FrozenModel, ModelOrigin
from megatron_rl.backends.hf.generator import HFGenerator
from megatron_rl.backends.hf.images import with_tower
from megatron_rl.backends.hf.model import (
    add_value_head,
    changing_tensors,
    fingerprint,
    load_critic,
    load_model,
)
from megatron_rl.backends.hf.stored_form import HFStoredForm
from megatron_rl.backends.hf.stream import HFPolicyStream
from megatron_rl.backends.hf.trainer import HFTrainer, HostResidentTrainer
from megatron_rl.backends.protocols import BASE, CRITIC, Actor
from megatron_rl.checkpoint.dcp_io import prepare_write, read_tensors
from megatron_rl.config import ModelSettings, Reference, RunSpec
from megatron_rl.models import value_head
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.precision import Precision
from megatron_rl.rollout.mixin import RolloutMixin
from megatron_rl.runtime.job import Job
from megatron_rl.runtime.ranks import Ranks

if TYPE_CHECKING:
    from megatron_rl.backends.hf.adapters import PeftAdapter


class HFRolloutMixin(RolloutMixin):
    """Gives a trainer of a transformers model data-parallel generation."""

    model: torch.nn.Module
    generator: HFGenerator


class HFActor(Actor, HFRolloutMixin):
    """With transformers' own generator, a rank both trains and generates."""


@dataclass(frozen=True)
class _HFGeneratorWeights:
    generator: HFGenerator

    def tensors(self) -> dict[str, torch.Tensor]:
        return changing_tensors(self.generator.own_copy)

    def set_version(self, version: int) -> None:
        self.generator.model, self.generator.version = self.generator.own_copy, version

    def prepare_save(self, folder: Path, ranks: Ranks, *, copy: bool) -> Callable[[], None]:
        return prepare_write(self.tensors(), folder, ranks, copy)

    def load(self, folder: Path) -> None:
        read_tensors(self.tensors(), folder)


def build_actor(
    spec: RunSpec,
    codec: Codec,
    steps: int,
    job: Job,
    weights: Path | None = None,
    adapter: Adapter | None = None,
    others: Mapping[str, ModelOrigin] | None = None,
    critic: CriticOrigin | None = None,
) -> Actor:
    """`weights` is a checkpoint to start from, in place of the model's safetensors.

    `others` are the teacher and a separate reference, by the column that each fills.
    """
    torch.manual_seed(spec.policy.model.seed % 2**32)
    settings, source, replicas = spec.policy, codec.source, Ranks(dist.group.WORLD)
    if not job.trains:
        return HFActor(
            model=None, trainer=None, stream=HFPolicyStream(None, HFStoredForm(), None, job)
        )
    model, trainer = _load(settings, source, weights), None
    exports = spec.runs_vllm or (spec.trains and replicas.rank == 0)
    form = HFStoredForm.of(model, source, weights) if exports else HFStoredForm()
    fingerprints = {BASE: fingerprint(model)} if adapter else {}
    critic_trainer = None
    if critic:  # Before the policy gets its adapter, as the two may share the base.
        with torch.random.fork_rng([]):  # The run draws what it would without a critic.
            critic_trainer, fingerprints[CRITIC] = _build_critic(
                spec.of_critic, critic, ModelOrigin(source, weights), model, steps, replicas
            )
    peft = _add_adapter(model, adapter) if adapter else None
    if spec.trains:
        frozen, offloaded = {}, spec.offloads_frozen_models
        for column, origin in (others or {}).items():
            with torch.random.fork_rng([]):  # A checkpoint is read into random weights.
                other = _load(settings, origin.source, origin.checkpoint)
            fingerprints[column] = fingerprint(other)
            frozen[column] = FrozenModel.of(other, offloaded=offloaded)
        if peft and spec.reference_shares_base:
            frozen[REFERENCE] = peft.starting_model()
        elif spec.reference is Reference.COPY:
            initial = _load(settings, source.with_frozen_tower, weights)
            frozen[REFERENCE] = FrozenModel.of(initial, offloaded=offloaded)
        trainer = HFTrainer(model, frozen, form, replicas, settings, spec.policy_steps(steps), peft)
    notes = form.untrained.notes()
    actor = HFActor(
        model=model, trainer=trainer, critic=critic_trainer, notes=notes, fingerprints=fingerprints
    )
    if spec.runs_vllm:
        actor.stream = HFPolicyStream(model, form, peft, job)
    elif spec.generates:
        most = spec.generator.sampling.inference_dynamic_batching_max_requests
        actor.generator = HFGenerator(codec, group=job.role.group, max_requests=most)
        actor.generator.top_tokens = spec.top_tokens
        if spec.placement.is_off_policy:
            actor.generator.own_copy = deepcopy(model)
            actor.generator_weights = _HFGeneratorWeights(actor.generator)
    return actor


def _build_critic(
    spec: RunSpec, critic: CriticOrigin, initial: ModelOrigin, policy: Any, steps: int, ranks: Ranks
) -> tuple[HFTrainer, str]:
    """Also returns the fingerprint of its first weights."""
    if critic.shares_base:
        base = (*policy.parameters(), *policy.buffers())
        model = add_value_head(deepcopy(policy, {id(tensor): tensor for tensor in base}))
        model = with_tower(model, initial.source.with_frozen_tower, initial.checkpoint)
    else:
        origin = critic.model or initial
        model = load_critic(origin.source.with_frozen_tower, policy.dtype, origin.checkpoint)
    peft = _add_adapter(model, critic.adapter) if critic.adapter else None
    model.set_output_embeddings(torch.nn.Identity())
    model.get_submodule(value_head.MODULE).requires_grad_()
    digest = fingerprint(model)
    given: tuple[Any, ...] = model, {}, None, ranks, spec.policy, steps - critic.first_step, peft
    if spec.ppo.offload_critic:
        return HostResidentTrainer(*given, shares_base=critic.shares_base), digest
    return HFTrainer(*given), digest


def read_hf_tensors(
    checkpoint: Path, settings: ModelSettings, source: ModelSource, precision: Precision
) -> Iterator[tuple[str, torch.Tensor]]:
    model = _load(settings, source, checkpoint)
    return HFStoredForm.of(model, source, checkpoint).tensors(
        model, model.dtype, precision.choose(model.dtype)
    )


def read_merged_tensors(
    origin: ModelOrigin,
    adapter: Adapter,
    settings: ModelSettings,
    check: Callable[[str], None],
    precision: Precision,
) -> Iterator[tuple[str, torch.Tensor]]:
    """`check` is given the base's fingerprint."""
    model = _load(settings, origin.source, origin.checkpoint)
    check(fingerprint(model))
    form = HFStoredForm.of(model, origin.source, origin.checkpoint)
    return _add_adapter(model, adapter).merged(form, precision)


def _add_adapter(model: torch.nn.Module, adapter: Adapter) -> "PeftAdapter":
    from megatron_rl.backends.hf.adapters import PeftAdapter  # PEFT takes seconds to import.

    return PeftAdapter(model, adapter)


def _load(settings: ModelSettings, source: ModelSource, weights: Path | None) -> Any:
    return load_model(source, torch.bfloat16 if settings.model.bf16 else torch.float32, weights)
