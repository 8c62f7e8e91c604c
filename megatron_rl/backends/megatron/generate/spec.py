"""What a generator is built from. A run has that in its plan, and a user's model is asked."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch.distributed as dist

from megatron_rl.backends.megatron.layout import check_placement
from megatron_rl.backends.megatron.model.stock_model import is_stock, length_limit, settings_of
from megatron_rl.backends.megatron.model.topology import Model, Topology, chunks_of
from megatron_rl.backends.megatron.weights.weight_sync import AdapterSync, MegatronWeightSync
from megatron_rl.config import ModelSettings, PlacementConfig, SamplingConfig
from megatron_rl.config.spec import TopTokens
from megatron_rl.errors import InputError
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import LengthLimit
from megatron_rl.models.source import ModelSource
from megatron_rl.runtime.job import Job
from megatron_rl.runtime.ranks import Ranks, on_host

WeightSync = MegatronWeightSync | AdapterSync


@dataclass(frozen=True, kw_only=True)
class GeneratorSpec:
    codec: Codec
    architecture: Architecture
    settings: ModelSettings  # With the generator's own layout.
    sampling: SamplingConfig
    placement: PlacementConfig
    topology: Topology  # The groups that this rank has already.
    job: Job
    length_limit: LengthLimit | None = None  # If it is below the architecture's.
    adapter: Adapter | None = None
    keeps_routes: bool = False
    top_tokens: TopTokens | None = None
    pooled_samples: int = 0  # The cache holds so many, even if fewer decode at once.
    # Frees device memory for the time of a rollout.
    making_room: Callable[[], AbstractContextManager[None]] = nullcontext

    def weight_sync(self, trained: Model | None, target: Model | None) -> WeightSync:
        """Collective over both roles. None is what a rank lacks."""
        trained = chunks_of(trained) if trained else None
        kind = AdapterSync if self.adapter else MegatronWeightSync
        return kind(trained, target, self.architecture, self.placement, self.job)


def spec_of_model(
    model: Model,
    hf_checkpoint: str | Path,
    sampling: SamplingConfig,
    placement: PlacementConfig,
    *,
    deterministic_mode: bool,
    keeps_routes: bool,
) -> GeneratorSpec:
    """Collective. The model is a stock GPTModel, or one from `load_hf_model`."""
    source, chunks = ModelSource(hf_checkpoint), chunks_of(model)
    first = chunks[0]
    if source.vision and not is_stock(first):  # They then share the tower's features.
        source.vision = first.architecture.vision
    codec = Codec(source)
    architecture = Architecture.of(codec.source) if is_stock(first) else first.architecture
    if keeps_routes and not architecture.experts:
        raise InputError("routing_replay is for a model with experts")
    settings = settings_of(chunks, architecture)
    own = replace(settings.model, deterministic_mode=deterministic_mode)
    check_placement(architecture, settings.layout, placement, dist.get_world_size())
    layout = placement.generator_layout(settings.layout)
    if layout.sizes == settings.layout.sizes:  # Then pad it alike, to share it.
        rows = first.vocab_size // layout.tensor_model_parallel_size
        own = replace(own, make_vocab_size_divisible_by=rows)
    ranks = on_host(range(dist.get_world_size()))
    return GeneratorSpec(
        codec=codec,
        architecture=architecture,
        settings=replace(settings, model=own, layout=layout),
        sampling=sampling,
        placement=placement,
        topology=Topology.of(chunks),
        job=Job(ranks, ranks, Ranks(dist.group.WORLD)),
        length_limit=length_limit(architecture) if is_stock(first) else None,
        adapter=None if is_stock(first) else first.adapter,
        keeps_routes=keeps_routes,
    )
