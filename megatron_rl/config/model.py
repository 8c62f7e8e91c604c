"""The settings of the model, of its adapter, and of where its parts go."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

from megatron_rl.config.settings import (
    Requirement,
    Section,
    choice,
    json_object,
    path,
    positive,
    positive_int,
    setting,
    switch,
    text,
    wait,
    whole_number,
)
from megatron_rl.samples import SampleMixin

EITHER_ADAPTER = "--lora-rank or --lora-adapter-path"


@dataclass(frozen=True)
class AdapterConfig(Section):
    """LoRA"""

    lora_rank: int | None = setting(None, positive_int, "train only adapters, of this rank")
    lora_alpha: float | None = setting(None, positive, "they are scaled by alpha / rank (32)")
    target_modules: tuple[str, ...] = setting(
        (),
        text,
        "Hugging Face's names, such as q_proj or lm_head (all-linear)",
        metavar="NAME",
        many=True,
    )
    lora_adapter_path: str | None = setting(
        None, path, "start from this PEFT adapter, with its own settings", metavar="DIR"
    )

    @property
    def is_on(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter_path)

    def requirements(self) -> dict[str, Requirement]:
        return dict.fromkeys(["lora_alpha", "target_modules"], (self.is_on, EITHER_ADAPTER))


@dataclass(frozen=True)
class ModelConfig(Section):
    """Model"""

    hf_checkpoint: str = setting("", path, "a Hugging Face name or folder", metavar="NAME_OR_DIR")
    pretrained_checkpoint: str | None = setting(
        None, path, "start from a torch_dist checkpoint's weights instead", metavar="DIR"
    )
    train_backend: str = choice("megatron", ["megatron", "hf"], "hf: any causal LM, data-parallel")
    bf16: bool = switch(False, "bf16 with fp32 masters; the default where the hardware has bf16")
    fp32: bool = switch(False, "fp32 throughout")
    transformer_impl: str | None = choice(
        None, ["local", "transformer_engine"], "default: Transformer Engine where it works"
    )
    seq_length: int | None = setting(
        None, positive_int, "tokens in prompt and response together; responses get what is left"
    )
    processor_kwargs: Mapping[str, Any] | None = setting(
        None, json_object, "for the model's image processor; exports get them too", metavar="JSON"
    )
    train_vision_tower: bool = switch(False, "train the vision tower and its projector too")
    make_vocab_size_divisible_by: int = setting(128, positive_int, "padding of each TP shard")
    seed: int = setting(1234, whole_number, "keys the order of prompts and the sampling")
    deterministic_mode: bool = switch(True, "make a run repeat and resume to the bit, on GPUs too")


@dataclass(frozen=True)
class LayoutConfig(Section):
    """Layout"""

    tensor_model_parallel_size: int = setting(1, positive_int, "TP")
    pipeline_model_parallel_size: int = setting(1, positive_int, "PP")
    context_parallel_size: int = setting(1, positive_int, "CP: splits a micro-batch's tokens")
    expert_model_parallel_size: int = setting(1, positive_int, "EP: splits a layer's experts")
    num_layers_per_virtual_pipeline_stage: int | None = setting(
        None, positive_int, "interleave the pipeline, in chunks of so many layers"
    )
    decoder_first_pipeline_num_layers: int | None = setting(
        None, positive_int, "the first stage's layers; default: as even as can be"
    )
    decoder_last_pipeline_num_layers: int | None = setting(
        None, positive_int, "the last stage's layers"
    )
    sequence_parallel: bool = switch(False, "split the norms' activations over TP")
    use_distributed_optimizer: bool = switch(False, "split the optimizer's state over DP")
    recompute_granularity: str | None = choice(None, ["full", "selective"], "what to recompute")
    recompute_method: str | None = choice(None, ["uniform", "block"], "for full recompute")
    recompute_num_layers: int | None = setting(None, positive_int, "for full recompute")
    recompute_modules: tuple[str, ...] | None = choice(
        None, ["core_attn", "layernorm", "mlp"], "for selective recompute", many=True
    )
    recompute_activations: bool = switch(False, "the same as --recompute-granularity selective")
    distributed_timeout_minutes: float = setting(
        10, wait, "a frozen or dead rank, or a hung GPU, ends the run within so long"
    )

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "TP": self.tensor_model_parallel_size,
            "PP": self.pipeline_model_parallel_size,
            "CP": self.context_parallel_size,
            "EP": self.expert_model_parallel_size,
        }

    def replicas(self, ranks: int) -> int:
        """Returns DP. Experts are spread over the same ranks, so EP takes none of its own."""
        return ranks // math.prod(size for name, size in self.sizes.items() if name != "EP")

    def describe(self, ranks: int) -> str:
        tp, pp, cp, ep = self.sizes.values()
        dense = f"TP {tp} x PP {pp}{f' x CP {cp}' * (cp > 1)} x DP {self.replicas(ranks)}"
        return dense + f" with EP {ep}" * (ep > 1)

    def stages(self, layers: int) -> list[list[range]]:
        """Returns the layers of each pipeline rank: one run, or one for each virtual stage."""
        depth = self.pipeline_model_parallel_size
        if chunk := self.num_layers_per_virtual_pipeline_stage:
            runs = [range(start, start + chunk) for start in range(0, layers, chunk)]
            return [runs[rank::depth] for rank in range(depth)]
        given = {0: self.decoder_first_pipeline_num_layers}
        given[depth - 1] = self.decoder_last_pipeline_num_layers
        counts = {rank: count for rank, count in given.items() if count}
        # The ends also have the embedding and the output layer, so they are the last to get more.
        free = [
            rank for rank in dict.fromkeys([*range(1, depth - 1), *given]) if rank not in counts
        ]
        shares = SampleMixin.split_evenly(range(layers - sum(counts.values())), len(free) or 1)
        counts |= dict(zip(free, map(len, shares), strict=False))
        bounds = [0, *accumulate(counts[rank] for rank in range(depth))]
        return [[range(start, stop)] for start, stop in pairwise(bounds)]

    def for_other_model(self) -> "LayoutConfig":
        """Returns the same groups, without what depends on the trained model's layers."""
        tp, pp, cp, ep = self.sizes.values()
        return LayoutConfig(tp, pp, cp, ep, sequence_parallel=self.sequence_parallel)

    def for_other_critic(self) -> "LayoutConfig":
        """Like `for_other_model`, but a model that trains also saves memory as this one does."""
        is_uniform = self.recompute_method == "uniform"  # Its size must divide a stage's layers.
        return replace(
            self,
            decoder_first_pipeline_num_layers=None,
            decoder_last_pipeline_num_layers=None,
            num_layers_per_virtual_pipeline_stage=None,
            recompute_num_layers=1 if is_uniform else self.recompute_num_layers,
        )

    def conflicts(self) -> Iterator[str]:
        is_full = self.recompute_granularity == "full"
        if is_full and not (self.recompute_method and self.recompute_num_layers):
            yield "--recompute-granularity full needs --recompute-method and --recompute-num-layers"
        if is_full and self.recompute_activations:
            yield "--recompute-activations means selective, but --recompute-granularity is full"

    def requirements(self) -> dict[str, Requirement]:
        full = (self.recompute_granularity == "full", "--recompute-granularity full")
        has_stages = self.pipeline_model_parallel_size > 1
        pipeline = (has_stages, "--pipeline-model-parallel-size above 1")
        plain = (not self.num_layers_per_virtual_pipeline_stage, "a pipeline that is not virtual")
        return {
            "num_layers_per_virtual_pipeline_stage": pipeline,
            "decoder_first_pipeline_num_layers": plain if has_stages else pipeline,
            "decoder_last_pipeline_num_layers": plain if has_stages else pipeline,
            "recompute_method": full,
            "recompute_num_layers": full,
            "recompute_modules": (
                self.recompute_granularity == "selective",
                "--recompute-granularity selective",
            ),
        }

    def idle(self) -> dict[str, str]:
        return {"sequence_parallel": "TP is 1"} if self.tensor_model_parallel_size == 1 else {}


@dataclass(frozen=True)
class PlacementConfig(Section):
    """Placement"""

    colocate: bool | None = switch(None, "every rank both generates and trains; the default")
    rollout_num_gpus: int | None = setting(None, positive_int, "the last N ranks only generate")
    rl_inference_tensor_model_parallel_size: int | None = setting(
        None, positive_int, "the generator's TP; default: the trainer's"
    )
    rl_inference_pipeline_model_parallel_size: int | None = setting(
        None, positive_int, "the generator's PP; default: the trainer's"
    )
    rl_inference_expert_model_parallel_size: int | None = setting(
        None, positive_int, "the generator's EP; default: the trainer's"
    )
    update_weights_interval: int = setting(1, positive_int, "steps between weight syncs")
    rl_generation_lag: int = setting(
        0, whole_number, "generate so many steps ahead of the one that trains"
    )
    check_weight_update_equal: bool = switch(False, "verify every sync, tensor by tensor")
    weight_sync_bucket_mb: float | None = setting(
        None, positive, "the most that a rank sends at once; default: 256, or 8 on a CPU"
    )
    rl_offload_optimizer_during_inference: bool = switch(
        False, "move the optimizer's state to the host while generating"
    )

    @property
    def most_steps_behind(self) -> int:
        """How much older than the trainer's the generator's weights can be."""
        return self.rl_generation_lag + self.update_weights_interval - 1

    @property
    def is_off_policy(self) -> bool:
        """Whether the generator's weights may be older than the trainer's."""
        return self.most_steps_behind > 0

    def generator_layout(self, layout: LayoutConfig) -> LayoutConfig:
        """Returns the generator's layout, given the trainer's."""
        depth = self.rl_inference_pipeline_model_parallel_size
        ends = layout if depth in (None, layout.pipeline_model_parallel_size) else LayoutConfig()
        return LayoutConfig(
            tensor_model_parallel_size=self.rl_inference_tensor_model_parallel_size
            or layout.tensor_model_parallel_size,
            pipeline_model_parallel_size=depth or layout.pipeline_model_parallel_size,
            expert_model_parallel_size=self.rl_inference_expert_model_parallel_size
            or layout.expert_model_parallel_size,
            decoder_first_pipeline_num_layers=ends.decoder_first_pipeline_num_layers,
            decoder_last_pipeline_num_layers=ends.decoder_last_pipeline_num_layers,
            distributed_timeout_minutes=layout.distributed_timeout_minutes,
        )

    def conflicts(self) -> Iterator[str]:
        if self.colocate is False and not self.rollout_num_gpus:
            yield "--no-colocate needs --rollout-num-gpus"

    def requirements(self) -> dict[str, Requirement]:
        return {
            "rl_generation_lag": (self.rollout_num_gpus, "--rollout-num-gpus"),
            "rl_offload_optimizer_during_inference": (not self.rollout_num_gpus, "--colocate"),
        }


@dataclass(frozen=True)
class ModelSettings:
    """How one copy of the model is built. `megatron` has the flags that are passed through."""

    model: ModelConfig = field(default_factory=ModelConfig)
    layout: LayoutConfig = field(default_factory=LayoutConfig)
    megatron: Mapping[str, Any] = field(default_factory=dict)
