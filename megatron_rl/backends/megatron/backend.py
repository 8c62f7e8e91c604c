"""The backend's mixin, and a run's actor, which has a trainer, a generator or both."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from megatron_rl.algorithms.columns import REFERENCE
from megatron_rl.backends import towers
from megatron_rl.backends.frozen import CriticOrigin, FrozenModel, ModelOrigin
from megatron_rl.backends.megatron.adapter_places import AdapterPlaces
from megatron_rl.backends.megatron.generate.generator import MegatronGenerator
from megatron_rl.backends.megatron.generate.generator_weights import MegatronGeneratorWeights
from megatron_rl.backends.megatron.generate.spec import GeneratorSpec, WeightSync
from megatron_rl.backends.megatron.model.adapters import (
    add_adapter,
    initialise_adapter,
    starting_model,
)
from megatron_rl.backends.megatron.model.experts import group_experts
from megatron_rl.backends.megatron.model.model_config import (
    for_inference,
    padded_vocab_size,
    transformer_config,
)
from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.backends.megatron.model.topology import Model, Topology, chunks_of
from megatron_rl.backends.megatron.model.value_model import ValueModel
from megatron_rl.backends.megatron.parameters import local_parameters, plain_shapes
from megatron_rl.backends.megatron.train.host_resident import HostResidentTrainer
from megatron_rl.backends.megatron.train.trainer import MegatronTrainer
from megatron_rl.backends.megatron.weights.loading import (
    gather_hf_tensors,
    load_torch_dist_weights,
    load_weights,
    weights_fingerprint,
)
from megatron_rl.backends.megatron.weights.stream import MegatronPolicyStream
from megatron_rl.backends.protocols import BASE, CRITIC, Actor
from megatron_rl.config import ModelSettings, Reference, RunSpec
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.form import StoredForm
from megatron_rl.models.stored.precision import Precision
from megatron_rl.models.vision.tower import fill_tower
from megatron_rl.rollout.mixin import RolloutMixin
from megatron_rl.runtime.job import Job


class MegatronRolloutMixin(RolloutMixin):
    """Gives a Megatron trainer generation and weight sync, across every parallel dimension."""

    model: Model
    generator: MegatronGenerator


@dataclass(kw_only=True)
class MegatronActor(Actor, MegatronRolloutMixin):
    sender: WeightSync | None = None  # The part in a sync of a rank that only trains.

    def sync_weights(self, version: int) -> None:
        if self.sender:
            self.sender.run(self.model)
        else:
            super().sync_weights(version)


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
    """`weights` is a torch_dist checkpoint to start from, in place of the model's safetensors.

    `others` are the teacher and a separate reference, by the column that each fills.
    """
    settings, source = spec.policy, codec.source
    if spec.runs_vllm and not job.trains:
        stream = MegatronPolicyStream(None, source, weights, adapter, spec, job)
        return MegatronActor(model=None, trainer=None, stream=stream)
    topology = _initialise(settings if job.trains else spec.generator, source)
    model = trainer = critic_trainer = form = None
    fingerprints = {}
    if job.trains:
        model = load_model(settings, source, topology, weights)
        if adapter:
            fingerprints[BASE] = weights_fingerprint(model)
            add_adapter(model, adapter)
            initialise_adapter(model, adapter)
    if model is not None and spec.trains:
        frozen, offloaded = {}, spec.offloads_frozen_models
        for column, origin in (others or {}).items():
            other = load_model(
                spec.separate_model, origin.source, topology, origin.checkpoint, frozen=True
            )
            job.role.barrier()
            fingerprints[column] = weights_fingerprint(other)
            frozen[column] = FrozenModel.of(other, offloaded=offloaded)
        if adapter and spec.reference_shares_base:
            frozen[REFERENCE] = starting_model(model, adapter)
        elif spec.reference is Reference.COPY:
            initial = load_model(settings, source.with_frozen_tower, topology, weights, frozen=True)
            frozen[REFERENCE] = FrozenModel.of(initial, offloaded=offloaded)
        form = stored_form(source, weights) if job.role.rank == 0 else None
        job.role.barrier()  # Some ranks load more slowly, and only the host may wait long.
        own_steps = spec.policy_steps(steps)
        trainer = MegatronTrainer(model, frozen, job.role, spec, own_steps, form, adapter)
        if critic:
            initial_model = ModelOrigin(source, weights)
            critic_trainer, fingerprints[CRITIC] = _build_critic(
                spec.of_critic, critic, initial_model, model, steps, job
            )
    notes = form.untrained.notes() if form else []
    actor = MegatronActor(
        model=model, trainer=trainer, critic=critic_trainer, notes=notes, fingerprints=fingerprints
    )
    if not spec.generates:
        return actor

    if trainer and spec.placement.rl_offload_optimizer_during_inference:
        actor.making_room = partial(_offloaded, [trainer, *filter(None, [critic_trainer])])
    if spec.runs_vllm:
        actor.stream = MegatronPolicyStream(model, source, weights, adapter, spec, job)
        return actor

    job.everyone.barrier()
    replicas = spec.generator.layout.replicas(spec.generating_ranks(job.everyone.size))
    generator = GeneratorSpec(
        codec=codec,
        architecture=Architecture.of(source),
        settings=spec.generator,
        sampling=spec.generator.sampling,
        placement=spec.placement,
        topology=topology,
        job=job,
        adapter=adapter,
        keeps_routes=spec.replays_routes,
        top_tokens=spec.top_tokens,
        pooled_samples=spec.policy.batch.pooled_samples(replicas),
        making_room=actor.making_room,
    )
    if job.generates:
        actor.generator = MegatronGenerator(model, generator)
        give_frozen_tower(actor.generator.model, source, weights)
        actor.generator_weights = MegatronGeneratorWeights(actor.generator)
    else:
        actor.sender = generator.weight_sync(model, None)
    return actor


def _build_critic(
    spec: RunSpec, critic: CriticOrigin, initial: ModelOrigin, policy: Model, steps: int, job: Job
) -> tuple[MegatronTrainer, str]:
    """Also returns the fingerprint of its first weights."""
    origin, topology = critic.model or initial, Topology.of(policy)
    architecture = Architecture.of(origin.source, as_critic=True)
    model = build_model(spec.policy, architecture, topology, frozen=False)
    shared = local_parameters(policy) if critic.shares_base else {}
    if shared:
        for name, parameter in local_parameters(model).items():
            parameter.data = shared[name].data if name in shared else torch.zeros_like(parameter)
        give_frozen_tower(model, origin.source, origin.checkpoint)
    else:
        _fill(model, architecture, origin.source, origin.checkpoint)
    job.role.barrier()  # Some ranks load more slowly, and only the host may wait long.
    fingerprint = weights_fingerprint(model)
    if critic.adapter:
        add_adapter(model, critic.adapter)
        initialise_adapter(model, critic.adapter)
    steps -= critic.first_step
    if spec.ppo.offload_critic:
        kind = partial(HostResidentTrainer, shares_base=critic.shares_base)
        return kind(model, {}, job.role, spec, steps, None, critic.adapter), fingerprint
    return MegatronTrainer(model, {}, job.role, spec, steps, None, critic.adapter), fingerprint


@contextmanager
def _offloaded(trainers: Sequence[MegatronTrainer]) -> Iterator[None]:
    with ExitStack() as stack:
        for trainer in trainers:
            stack.enter_context(trainer.offloaded())
        yield


def read_hf_tensors(
    checkpoint: Path, settings: ModelSettings, source: ModelSource, precision: Precision
) -> Iterator[tuple[str, Tensor]]:
    topology = _initialise(settings, source)
    model = load_model(settings, source, topology, checkpoint, frozen=True)
    plain = gather_hf_tensors(model, Architecture.of(source))
    dtype = torch.bfloat16 if settings.model.bf16 else torch.float32
    return stored_form(source, checkpoint).export(plain, precision.choose(dtype))


def read_merged_tensors(
    origin: ModelOrigin,
    adapter: Adapter,
    settings: ModelSettings,
    check: Callable[[str], None],
    precision: Precision,
) -> Iterator[tuple[str, Tensor]]:
    """`check` is given the base's fingerprint."""
    source, architecture = origin.source, Architecture.of(origin.source)
    topology = _initialise(settings, source)
    model = load_model(settings, source, topology, origin.checkpoint, frozen=True)
    check(weights_fingerprint(model))
    merged, dtype = AdapterPlaces(adapter, architecture).merged(
        partial(gather_hf_tensors, model, architecture),
        adapter.initial_tensors(),
        torch.bfloat16 if settings.model.bf16 else torch.float32,
        precision,
    )
    return stored_form(source, origin.checkpoint).export(merged, dtype)


def load_model(
    settings: ModelSettings,
    source: ModelSource,
    topology: Topology,
    weights: Path | None,
    frozen: bool = False,
) -> torch.nn.Module:
    architecture = Architecture.of(source)
    model = build_model(settings, architecture, topology, frozen=frozen)
    _fill(model, architecture, source, weights)
    return model.eval().requires_grad_(False) if frozen else model


def _fill(
    model: Model, architecture: Architecture, source: ModelSource, weights: Path | None
) -> None:
    if weights:
        load_torch_dist_weights(model, weights)
    else:
        load_weights(model, architecture, source)
    if architecture.trained_tower and weights and (first := chunks_of(model)[0]).pre_process:
        parameters = first.get_submodule(towers.MODULE).named_parameters()
        fill_tower(parameters, towers.stored_tower(source, weights))
    give_frozen_tower(model, source, weights)


def give_frozen_tower(model: Model, source: ModelSource, weights: Path | None) -> None:
    first = chunks_of(model)[0]
    if source.vision and first.pre_process and not first.tower:
        dtype = first.config.params_dtype
        first.tower = towers.frozen_tower(source.with_frozen_tower, weights, dtype)


def build_model(
    settings: ModelSettings, architecture: Architecture, topology: Topology, *, frozen: bool
) -> torch.nn.Module:
    """Returns one PolicyModel, or under a virtual pipeline a list of them."""
    model_config = transformer_config(architecture, settings, topology)
    model_config = for_inference(model_config) if frozen else model_config
    vocabulary = padded_vocab_size(architecture, settings.model, topology)
    shared = model_config, architecture, topology, vocabulary
    runs = settings.layout.stages(architecture.layers)[topology.pp.rank]
    kind = ValueModel if architecture.has_value_head else PolicyModel
    model: torch.nn.Module
    if len(runs) == 1:
        model = kind(*shared, runs[0])
    else:
        model = torch.nn.ModuleList(kind(*shared, run, n) for n, run in enumerate(runs))
    if model_config.transformer_impl == "local":
        group_experts(model)
    return model


def stored_form(source: ModelSource, checkpoint: Path | None) -> StoredForm:
    architecture = Architecture.of(source)
    form = StoredForm.of(source, architecture, plain_shapes(architecture), checkpoint)
    form.untrained = towers.with_tower_of(checkpoint, source, form.untrained)
    return form


def _initialise(settings: ModelSettings, source: ModelSource) -> Topology:
    layers = source.config.get_text_config().num_hidden_layers
    return Topology.initialise(settings.layout, layers, settings.model.seed)
