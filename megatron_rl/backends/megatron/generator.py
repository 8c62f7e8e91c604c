"""A generator for a Megatron model, and the link that keeps it current."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_rl.backends.megatron.generate.decoder import Decoder
from megatron_rl.backends.megatron.layout import check_placement
from megatron_rl.backends.megatron.model.chunks import Model, chunks_of
from megatron_rl.backends.megatron.model.stock_model import settings_of
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.backends.megatron.weights.weight_sync import SyncOptions, WeightSync
from megatron_rl.config import Config, PlacementConfig, SamplingConfig
from megatron_rl.errors import InputError
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.runtime.ranks import Ranks


class MegatronGenerator:
    """What `MegatronRolloutMixin` generates with. Only its constructor is public.

    `model` is the GPTModel under training, or its list of chunks, and gives the precision and the
    default layout. `hf_checkpoint` is the name or folder that has its config and tokenizer.
    Construction is collective. In the model's own layout, the weights are shared, not copied.
    """

    def __init__(
        self,
        model: Model,
        hf_checkpoint: str | Path,
        *,
        cache_gb: float | None = None,
        max_requests: int = 256,
        tensor_model_parallel_size: int | None = None,
        pipeline_model_parallel_size: int | None = None,
        expert_model_parallel_size: int | None = None,
        check_weights: bool = False,
    ) -> None:
        if max_requests < 1:
            raise InputError(f"max_requests={max_requests} must be 1 or more")
        codec, trained = Codec(ModelSource(hf_checkpoint)), chunks_of(model)
        architecture = Architecture.of(codec.source)
        config = replace(
            settings_of(trained, architecture),
            sampling=SamplingConfig(
                inference_dynamic_batching_buffer_size_gb=cache_gb,
                inference_dynamic_batching_max_requests=max_requests,
            ),
            placement=PlacementConfig(
                rl_inference_tensor_model_parallel_size=tensor_model_parallel_size,
                rl_inference_pipeline_model_parallel_size=pipeline_model_parallel_size,
                rl_inference_expert_model_parallel_size=expert_model_parallel_size,
                check_weight_update_equal=check_weights,
            ),
        )
        if config.generator_layout.sizes == config.layout.sizes:  # Then pad it alike, to share it.
            rows = trained[0].vocab_size // config.layout.tensor_model_parallel_size
            config = replace(config, model=replace(config.model, make_vocab_size_divisible_by=rows))
        check_placement(architecture, config, dist.get_world_size())
        self._build(trained, config, codec, Ranks(dist.group.WORLD), generates=True)

    @classmethod
    def _for_run(cls, *arguments: Any, generates: bool) -> "MegatronGenerator":
        """Also on a rank that has only one of the two models."""
        generator = cls.__new__(cls)
        generator._build(*arguments, generates=generates)
        return generator

    def _build(
        self, trained: Model | None, config: Config, codec: Codec, ranks: Ranks, *, generates: bool
    ) -> None:
        self._own_decoder = None
        if generates:
            self._own_decoder = Decoder(config, codec, _topology(trained, config, codec))
        placement = config.placement
        self._weight_sync = WeightSync(
            trained,
            self._own_decoder.model if self._own_decoder else None,
            Architecture.of(codec.source),
            ranks,
            SyncOptions(
                may_alias=not placement.is_off_policy,
                verifies=placement.check_weight_update_equal,
                bucket_mb=placement.weight_sync_bucket_mb,
            ),
        )

    @property
    def _decoder(self) -> Decoder:
        if self._own_decoder is None:
            raise RuntimeError("this rank only trains")
        return self._own_decoder

    def _sync(self, model: Model | None, version: int) -> None:
        self._weight_sync.run(chunks_of(model) if model else None)
        if self._own_decoder:
            self._own_decoder.set_version(version)


def _topology(trained: Model | None, config: Config, codec: Codec) -> Topology:
    layout = config.generator_layout
    if trained is None:
        return Topology.initialise(layout, codec.source.config.num_hidden_layers, config.model.seed)
    return Topology.of(trained) if layout.sizes == config.layout.sizes else Topology.beside(layout)
