"""What a rank keeps from the first step to the last: weights, gradients and optimizer state."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from megatron_rl.backends.megatron.adapter_places import adapted_layer
from megatron_rl.backends.megatron.parameters import layer_parameters
from megatron_rl.config import Config, LayoutConfig
from megatron_rl.config.peer_flags import offloaded_fraction
from megatron_rl.estimate.parts import Part, Parts, added
from megatron_rl.models.adapters.adapter import Adapter, Projection
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import Layer


@dataclass(frozen=True)
class Models:
    """The trained model, and what a run holds beside it."""

    trained: Architecture
    adapter: Adapter | None = None
    others: Mapping[Part, Architecture] = field(default_factory=dict)  # A teacher, or --ref-load.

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


def number_bytes(config: Config) -> int:
    return 2 if config.model.bf16 else 4


def keeps_starting_adapter(config: Config) -> bool:
    """Whether the KL reference is a copy of a given adapter, which is never offloaded."""
    loss = config.loss
    return bool(config.adapter.lora_adapter_path and loss.grpo_kl_beta and not loss.ref_load)


def vocabulary_rows(model: Architecture, config: Config, layout: LayoutConfig) -> int:
    """Returns a TP rank's rows of the embedding, with their padding."""
    tp = layout.tensor_model_parallel_size
    return model.padded_vocab_size(config.model.make_vocab_size_divisible_by * tp) // tp


def layers_of(model: Architecture, layout: LayoutConfig, stage: int) -> list[int]:
    return [number for run in layout.stages(model.layers)[stage] for number in run]


def weight_bytes(model: Architecture, config: Config, layout: LayoutConfig, stage: int) -> float:
    return sum(_parameters(model, config, layout, stage)) * number_bytes(config)


def trainer_state(models: Models, config: Config, ranks: int, stage: int) -> Parts:
    """Returns what a rank of this stage has on its device, but for frozen models."""
    held = {
        Part.WEIGHTS: weight_bytes(models.trained, config, config.layout, stage),
        Part.ADAPTER: sum(_adapter(models, config.layout, stage)) * number_bytes(config),
    }
    if config.replay.debug_rollout_only:
        return added(held)
    if keeps_starting_adapter(config):
        held[Part.REFERENCE] = held[Part.ADAPTER]
    trained, updated = sum(_trained(models, config, stage)), _updated(models, config, ranks, stage)
    kept = updated * (1 - offloaded_fraction(config.megatron))
    held[Part.GRADIENTS] = 4 * trained
    if "grad_reduce_in_bf16" in config.megatron:  # The optimizer then widens its share of them.
        held[Part.GRADIENTS] = 2 * trained + 4 * kept
    held[Part.OPTIMIZER] = 4 * kept * (len(config.optimizer.moments) + config.model.bf16)
    return added(held)


def offloaded_bytes(models: Models, config: Config, ranks: int, stage: int) -> float:
    """Returns the optimizer's host memory: masters, moments and a copy of the gradients."""
    share = 0 if config.replay.debug_rollout_only else offloaded_fraction(config.megatron)
    return 4 * _updated(models, config, ranks, stage) * share * (len(config.optimizer.moments) + 2)


def checkpoint_copy_bytes(models: Models, config: Config, ranks: int, stage: int) -> float:
    """Returns the host memory of a background save. Replicas write each tensor only once."""
    if not config.saving.async_save or config.replay.debug_rollout_only:
        return 0
    weights = sum(_trained(models, config, stage)) * number_bytes(config)
    states = len(config.optimizer.moments) + config.model.bf16
    return weights + 4 * states * _updated(models, config, ranks, stage)


def frozen_models(models: Models, config: Config, stage: int) -> Parts:
    """Under an adapter, the KL reference shares the trained model's base."""
    if config.replay.debug_rollout_only:
        return {}
    held = {}
    if config.loss.grpo_kl_beta and not models.adapter:
        held[Part.REFERENCE] = weight_bytes(models.trained, config, config.layout, stage)
    layout = config.layout.for_other_model()
    return held | {
        part: weight_bytes(other, config, layout, stage) for part, other in models.others.items()
    }


def generator_state(models: Models, config: Config, stage: int) -> Parts:
    """Returns the generator's own weights, which leaves out those that alias the trainer's."""
    layout = config.generator_layout
    weights = weight_bytes(models.trained, config, layout, stage)
    # It has the adapter's pairs, and their factors for this rank's rows.
    held = {Part.ADAPTER: 2 * sum(_adapter(models, layout, stage)) * number_bytes(config)}
    if config.placement.rollout_num_gpus:
        held[Part.WEIGHTS] = weights
    elif not _aliases(models, config):
        held[Part.GENERATOR_COPY] = weights
    return added(held)


def _aliases(models: Models, config: Config) -> bool:
    ours, theirs, layers = config.generator_layout, config.layout, models.trained.layers
    is_alike = ours.stages(layers) == theirs.stages(layers) and all(
        ours.sizes[name] == theirs.sizes[name] for name in ("TP", "EP")
    )
    return is_alike and (models.adapter is not None or not config.placement.is_off_policy)


def _trained(models: Models, config: Config, stage: int) -> Parameters:
    if models.adapter:
        return _adapter(models, config.layout, stage)
    return _parameters(models.trained, config, config.layout, stage)


def _updated(models: Models, config: Config, ranks: int, stage: int) -> float:
    """Counts the parameters whose optimizer state a rank holds."""
    dense, of_experts = _trained(models, config, stage)
    if not config.layout.use_distributed_optimizer:
        return dense + of_experts
    tp, pp, _, ep = config.layout.sizes.values()
    in_a_stage = (ranks - (config.placement.rollout_num_gpus or 0)) // pp
    return (dense * tp + of_experts * ep) / in_a_stage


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


def _parameters(
    model: Architecture, config: Config, layout: LayoutConfig, stage: int
) -> Parameters:
    tp, pp, _, ep = layout.sizes.values()
    layers = [
        _layer_parameters(model.layer_specs[number], model.hidden_size, tp)
        for number in layers_of(model, layout, stage)
    ]
    is_first, is_last = stage == 0, stage == pp - 1
    tables = (is_first or is_last) if model.tied else is_first + is_last
    ends = (tables * vocabulary_rows(model, config, layout) + is_last) * model.hidden_size
    dense, of_experts = map(sum, zip(*layers, strict=True))
    return Parameters(dense + ends, of_experts / ep)


@cache  # A layer may have hundreds of experts, and a search for settings asks again and again.
def _layer_parameters(layer: Layer, hidden: int, tp: int) -> Parameters:
    counts = [0, 0]
    for spec in layer_parameters(layer, hidden, "").values():
        counts[spec.is_expert] += math.prod(spec.shard_shape(tp, 0))
    return Parameters(*counts)
