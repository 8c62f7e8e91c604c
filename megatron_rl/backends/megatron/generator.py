"""A generator for a user's own Megatron model, and the link that keeps it current."""

from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from megatron_rl.backends.megatron.generate.decoder import Decoder
from megatron_rl.backends.megatron.layout import check_placement
from megatron_rl.backends.megatron.model.chunks import Model, chunks_of
from megatron_rl.backends.megatron.model.stock_model import length_limit, settings_of
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.backends.megatron.weights.weight_sync import MegatronWeightSync
from megatron_rl.config import PlacementConfig, SamplingConfig
from megatron_rl.errors import InputError
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.runtime.ranks import Ranks, on_host


class MegatronGenerator:
    """What `MegatronRolloutMixin` generates with. Only its constructor and `close` are public.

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
        deterministic_mode: bool = True,
    ) -> None:
        if max_requests < 1:
            raise InputError(f"max_requests={max_requests} must be 1 or more")
        codec, trained = Codec(ModelSource(hf_checkpoint)), chunks_of(model)
        architecture = Architecture.of(codec.source)
        sampling = SamplingConfig(
            inference_dynamic_batching_buffer_size_gb=cache_gb,
            inference_dynamic_batching_max_requests=max_requests,
        )
        placement = PlacementConfig(
            rl_inference_tensor_model_parallel_size=tensor_model_parallel_size,
            rl_inference_pipeline_model_parallel_size=pipeline_model_parallel_size,
            rl_inference_expert_model_parallel_size=expert_model_parallel_size,
            check_weight_update_equal=check_weights,
        )
        settings = settings_of(trained, architecture)
        own = replace(settings.model, deterministic_mode=deterministic_mode)
        check_placement(architecture, settings.layout, placement, dist.get_world_size())
        layout = placement.generator_layout(settings.layout)
        if layout.sizes == settings.layout.sizes:  # Then pad it alike, to share it.
            rows = trained[0].vocab_size // layout.tensor_model_parallel_size
            own = replace(own, make_vocab_size_divisible_by=rows)
        settings = replace(settings, model=own, layout=layout)

        topology, ranks = (
            Topology.of(trained).with_layout(layout),
            on_host(range(dist.get_world_size())),
        )
        self.decoder = Decoder(settings, sampling, codec, topology, ranks)
        self.decoder.length_limit = length_limit(architecture)
        self.weight_sync = MegatronWeightSync(
            trained, self.decoder, architecture, placement, ranks, Ranks(dist.group.WORLD)
        )

    def close(self) -> None:
        """Collective. Frees the graphs and their memory. A later rollout captures them anew."""
        self.decoder.runner.graphs.clear()
