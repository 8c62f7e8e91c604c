"""What a rank keeps from the first step to the last: weights, gradients and optimizer state."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from megatron_rl.backends.megatron.adapter_places import adapted_layer
from megatron_rl.backends.megatron.parameters import layer_parameters
from megatron_rl.config import LayoutConfig, ModelSettings, Reference, RunSpec
from megatron_rl.config.peer_flags import offloaded_fraction
from megatron_rl.config.spec import TrainedRole
from megatron_rl.estimate.parts import Part, PartSizes, added
from megatron_rl.models.adapters.adapter import Adapter, Projection
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import Layer


@dataclass(frozen=True)
class Models:
    """The trained model, and what a run holds beside it."""

    trained: Architecture
    adapter: Adapter | None = None
    others: Mapping[Part, Architecture] = field(default_factory=dict)  # A teacher, or --ref-load.
    critic: "Models | None" = None

    @cached_property
    def adapted(self) -> list[list[Projection]]:
        """The projections that have an adapter, for each layer."""
        by_layer: list[list[Projection]] = [[] for _ in self.trained.layer_specs]
        for name, projection in self.adapter.projections.items() if self.adapter else ():
            by_layer[adapted_layer(name, self.trained)].append(projection)
        return by_layer


class Parameters(NamedTuple):
    """A rank's, counted apart because experts are split over other ranks than the rest is."""

    dense: float
    of_experts: float


def number_bytes(settings: ModelSettings) -> int:
    return 2 if settings.model.bf16 else 4


def vocabulary_rows(model: Architecture, settings: ModelSettings) -> int:
    """Returns a TP rank's rows of the embedding, with their padding."""
    tp = settings.layout.tensor_model_parallel_size
    return model.padded_vocab_size(settings.model.make_vocab_size_divisible_by * tp) // tp


def layers_of(model: Architecture, layout: LayoutConfig, stage: int) -> list[int]:
    return [number for run in layout.stages(model.layers)[stage] for number in run]


def weight_bytes(model: Architecture, settings: ModelSettings, stage: int) -> float:
    return sum(_parameters(model, settings, stage)) * number_bytes(settings)


def optimizer_bytes(role: TrainedRole) -> int:
    """Returns what a parameter takes: its moments, and under bf16 its fp32 master."""
    return 4 * (len(role.optimizer.moments) + role.model.bf16)


def trainer_state(models: Models, spec: RunSpec, ranks: int, stage: int) -> PartSizes:
    """Returns what a rank of this stage has on its device, but for frozen models."""
    policy = spec.policy
    held = {
        Part.WEIGHTS: weight_bytes(models.trained, policy, stage),
        Part.ADAPTER: _adapter_bytes(models, policy, stage),
    }
    if not spec.trains:
        return added(held)
    if spec.reference is Reference.STARTING_ADAPTER:  # That copy is never offloaded.
        held[Part.REFERENCE] = held[Part.ADAPTER]
    trained, updated = sum(_trained(models, policy, stage)), _updated(models, spec, ranks, stage)
    kept = updated * (1 - offloaded_fraction(policy.megatron))
    held[Part.GRADIENTS] = 4 * trained
    if "grad_reduce_in_bf16" in policy.megatron:  # The optimizer then widens its share of them.
        held[Part.GRADIENTS] = 2 * trained + 4 * kept
    held[Part.OPTIMIZER] = kept * optimizer_bytes(policy)
    return added(held)


def critic_state(models: Models, spec: RunSpec, ranks: int, stage: int) -> tuple[PartSizes, float]:
    """Returns what a critic has on the device as it trains, and how much of that is gradients."""
    if models.critic is None:
        return {}, 0
    own = trainer_state(models.critic, spec.of_critic, ranks, stage)
    shares_base = models.critic.adapter and not spec.ppo.critic_load
    weights = own.get(Part.ADAPTER, 0) + (0 if shares_base else own[Part.WEIGHTS])
    training = own[Part.GRADIENTS] + own.get(Part.OPTIMIZER, 0)
    return {Part.CRITIC: weights, Part.CRITIC_OPTIMIZER: training}, own[Part.GRADIENTS]


def offloaded_bytes(models: Models, spec: RunSpec, ranks: int, stage: int) -> float:
    """Returns the optimizer's host memory: masters, moments and a copy of the gradients."""
    share = offloaded_fraction(spec.policy.megatron) if spec.trains else 0
    copies = len(spec.policy.optimizer.moments) + 2
    return 4 * _updated(models, spec, ranks, stage) * share * copies


def checkpoint_copy_bytes(models: Models, spec: RunSpec, ranks: int, stage: int) -> float:
    """Returns the host memory of a background save. Replicas write each tensor only once."""
    if not (spec.trains and spec.saving.async_save):
        return 0
    weights = sum(_trained(models, spec.policy, stage)) * number_bytes(spec.policy)
    return weights + optimizer_bytes(spec.policy) * _updated(models, spec, ranks, stage)


def frozen_models(models: Models, spec: RunSpec, stage: int) -> PartSizes:
    """Returns the weights of the teacher and the KL reference, where each has its own."""
    held = {}
    if spec.trains and spec.reference is Reference.COPY:
        held[Part.REFERENCE] = weight_bytes(models.trained, spec.policy, stage)
    for part, other in models.others.items():
        held[part] = weight_bytes(other, spec.separate_model, stage)
    return held


def generator_state(models: Models, spec: RunSpec, stage: int) -> PartSizes:
    """Returns the generator's own weights, which leaves out those that alias the trainer's."""
    weights = weight_bytes(models.trained, spec.generator, stage)
    # It has the adapter's pairs, and their factors for this rank's rows.
    held = {Part.ADAPTER: 2 * _adapter_bytes(models, spec.generator, stage)}
    if spec.placement.rollout_num_gpus:
        held[Part.WEIGHTS] = weights
    elif not _aliases(models, spec):
        held[Part.GENERATOR_COPY] = weights
    return added(held)


def vllm_weights(model: Architecture, role: ModelSettings) -> tuple[float, float]:
    """Returns the bytes on a rank, and in the whole model. Without EP, its TP splits experts."""
    tp, _, _, ep = role.layout.sizes.values()
    dense, of_experts = (number_bytes(role) * count for count in _parameters(model, role, 0))
    return dense + of_experts * ep / max(tp, ep), dense * tp + of_experts * ep


def _aliases(models: Models, spec: RunSpec) -> bool:
    ours, theirs, layers = spec.generator.layout, spec.policy.layout, models.trained.layers
    is_alike = ours.stages(layers) == theirs.stages(layers) and all(
        ours.sizes[name] == theirs.sizes[name] for name in ("TP", "EP")
    )
    return is_alike and (models.adapter is not None or not spec.placement.is_off_policy)


def _trained(models: Models, settings: ModelSettings, stage: int) -> Parameters:
    if models.adapter:
        return _adapter(models, settings.layout, stage)
    return _parameters(models.trained, settings, stage)


def _updated(models: Models, spec: RunSpec, ranks: int, stage: int) -> float:
    """Counts the parameters whose optimizer state a rank holds."""
    dense, of_experts = _trained(models, spec.policy, stage)
    if not spec.policy.layout.use_distributed_optimizer:
        return dense + of_experts
    tp, pp, _, ep = spec.policy.layout.sizes.values()
    return (dense * tp + of_experts * ep) / (spec.training_ranks(ranks) // pp)


def _adapter_bytes(models: Models, settings: ModelSettings, stage: int) -> float:
    return sum(_adapter(models, settings.layout, stage)) * number_bytes(settings)


def _adapter(models: Models, layout: LayoutConfig, stage: int) -> Parameters:
    if not models.adapter:
        return Parameters(0, 0)
    layers = layers_of(models.trained, layout, stage)
    return adapter_parameters((own for number in layers for own in models.adapted[number]), layout)


def adapter_parameters(projections: Iterable[Projection], layout: LayoutConfig) -> Parameters:
    """TP does not split an adapter."""
    sizes = [(own.rank * (own.inputs + own.outputs), own.experts) for own in projections]
    return Parameters(
        sum(size for size, experts in sizes if not experts),
        sum(size * experts for size, experts in sizes) / layout.expert_model_parallel_size,
    )


def _parameters(model: Architecture, settings: ModelSettings, stage: int) -> Parameters:
    tp, pp, _, ep = settings.layout.sizes.values()
    layers = [
        _layer_parameters(model.layer_specs[number], model.hidden_size, tp)
        for number in layers_of(model, settings.layout, stage)
    ]
    is_first, is_last = stage == 0, stage == pp - 1
    tables = (is_first or is_last) if model.tied else is_first + is_last
    tables, vectors = (is_first, 2 * is_last) if model.has_value_head else (tables, is_last)
    ends = (tables * vocabulary_rows(model, settings) + vectors) * model.hidden_size
    ends += is_first * sum(map(math.prod, model.trained_tower.values()))
    dense, of_experts = sum(one.dense for one in layers), sum(one.of_experts for one in layers)
    return Parameters(dense + ends, of_experts / ep)


def in_layers(model: Architecture, tp: int) -> Parameters:
    """Counts a TP rank's part of all the layers, with all of their experts."""
    layers = [_layer_parameters(layer, model.hidden_size, tp) for layer in model.layer_specs]
    return Parameters(*map(sum, zip(*layers, strict=True)))


@cache  # A layer may have hundreds of experts, and a search for settings asks again and again.
def _layer_parameters(layer: Layer, hidden: int, tp: int) -> Parameters:
    counts = [0, 0]
    for spec in layer_parameters(layer, hidden, "").values():
        counts[spec.is_expert] += math.prod(spec.shard_shape(tp, 0))
    return Parameters(*counts)
