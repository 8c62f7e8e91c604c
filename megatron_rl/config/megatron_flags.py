"""The further Megatron-LM flags that are understood, in three tables, in Megatron-LM's spelling."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from megatron_rl.config.settings import fraction, positive_int, real, text, whole_number

Target = Literal["transformer", "optimizer", "ddp"]
Parse = Callable[[str], Any] | None  # None: a switch.


@dataclass(frozen=True)
class PassThrough:
    """Sets `field` of megatron-core's configs to the flag's value, or for a switch to `sets`."""

    targets: tuple[Target, ...]
    field: str
    parse: Parse = None
    sets: Any = True
    needs: Literal["transformer_engine"] | None = None


def _router_dtype(word: str) -> str:
    if word not in ("fp32", "fp64"):
        raise ValueError("fp32 or fp64")
    return word


_RUN_OF_LAYERS = re.compile(r"\[([01](?:,[01])*)\](?:\*(\d{1,4}))?")


def layers_with_experts(pattern: str, layers: int) -> list[int]:
    """Reads --moe-layer-freq: a period, or a 0 or 1 for each layer, as in `[0]*3+[1]*58`."""
    if re.fullmatch(r"[1-9]\d{0,3}", pattern):
        return [int(layer % int(pattern) == 0) for layer in range(layers)]
    marks: list[int] = []
    for run in re.sub(r"^\((.*)\)$", r"\1", pattern.replace(" ", "")).split("+"):
        if not (found := _RUN_OF_LAYERS.fullmatch(run)):
            raise ValueError("a period, or a 0 or 1 for each layer, as in [0]*3+[1]*58")
        marks += list(map(int, found[1].split(","))) * int(found[2] or 1)
    return marks


def _layer_pattern(word: str) -> str:
    layers_with_experts(word, 0)
    return word


_TRANSFORMER: tuple[Target, ...] = ("transformer",)
_OPTIMIZER: tuple[Target, ...] = ("optimizer",)
_DDP: tuple[Target, ...] = ("ddp",)

PASS_THROUGH = {
    # Overlap
    "overlap_grad_reduce": PassThrough(_DDP, "overlap_grad_reduce"),
    "overlap_param_gather": PassThrough(_DDP + _OPTIMIZER, "overlap_param_gather"),
    "ddp_bucket_size": PassThrough(_DDP, "bucket_size", positive_int),
    "ddp_pad_buckets_for_high_nccl_busbw": PassThrough(_DDP, "pad_buckets_for_high_nccl_busbw"),
    # Fusion
    "no_gradient_accumulation_fusion": PassThrough(
        _TRANSFORMER, "gradient_accumulation_fusion", sets=False
    ),
    "no_bias_swiglu_fusion": PassThrough(_TRANSFORMER, "bias_activation_fusion", sets=False),
    "no_bias_dropout_fusion": PassThrough(_TRANSFORMER, "bias_dropout_fusion", sets=False),
    "no_persist_layer_norm": PassThrough(_TRANSFORMER, "persist_layer_norm", sets=False),
    # Precision
    "accumulate_allreduce_grads_in_fp32": PassThrough(_DDP, "grad_reduce_in_fp32"),
    "grad_reduce_in_bf16": PassThrough(_DDP, "grad_reduce_in_fp32", sets=False),
    "use_precision_aware_optimizer": PassThrough(
        _OPTIMIZER, "use_precision_aware_optimizer", needs="transformer_engine"
    ),
    # Memory
    "distribute_saved_activations": PassThrough(_TRANSFORMER, "distribute_saved_activations"),
    "optimizer_cpu_offload": PassThrough(_OPTIMIZER, "optimizer_cpu_offload"),
    "optimizer_offload_fraction": PassThrough(_OPTIMIZER, "optimizer_offload_fraction", fraction),
    "overlap_cpu_optimizer_d2h_h2d": PassThrough(_OPTIMIZER, "overlap_cpu_optimizer_d2h_h2d"),
    # Mixture of experts
    "moe_grouped_gemm": PassThrough(_TRANSFORMER, "moe_grouped_gemm", needs="transformer_engine"),
    "moe_permute_fusion": PassThrough(
        _TRANSFORMER, "moe_permute_fusion", needs="transformer_engine"
    ),
    "moe_router_dtype": PassThrough(_TRANSFORMER, "moe_router_dtype", _router_dtype),
    # Weight decay
    "apply_wd_to_qk_layernorm": PassThrough(_OPTIMIZER, "apply_wd_to_qk_layernorm"),
}

# Pasted from a model's script, and checked against the model's own config.
ARCHITECTURE: dict[str, Parse] = {
    "num_layers": positive_int,
    "hidden_size": positive_int,
    "ffn_hidden_size": positive_int,
    "num_attention_heads": positive_int,
    "group_query_attention": None,
    "num_query_groups": positive_int,
    "kv_channels": positive_int,
    "vocab_size": positive_int,
    "max_position_embeddings": positive_int,
    "swiglu": None,
    "normalization": text,
    "norm_epsilon": real,
    "qk_layernorm": None,
    "disable_bias_linear": None,
    "add_qkv_bias": None,
    "untie_embeddings_and_output_weights": None,
    "position_embedding_type": text,
    "use_rotary_position_embeddings": None,
    "no_position_embedding": None,
    "rotary_base": real,
    "rotary_percent": real,
    "rotary_interleaved": None,
    "use_rope_scaling": None,
    "rope_scaling_factor": real,
    "hidden_dropout": real,
    "attention_dropout": real,
    "num_experts": positive_int,
    "moe_layer_freq": _layer_pattern,
    "moe_ffn_hidden_size": positive_int,
    "moe_router_topk": positive_int,
    "moe_router_pre_softmax": None,
    "moe_router_score_function": text,
    "moe_router_enable_expert_bias": None,
    "moe_router_topk_scaling_factor": real,
    "moe_router_num_groups": positive_int,
    "moe_router_group_topk": positive_int,
    "moe_shared_expert_intermediate_size": positive_int,
    "moe_shared_expert_gate": None,
    "rotary_scaling_factor": real,
    "mscale": real,
    "mscale_all_dim": real,
    "apply_layernorm_1p": None,
    "attention_output_gate": None,
    "softmax_type": text,
    "multi_latent_attention": None,
    "q_lora_rank": positive_int,
    "kv_lora_rank": positive_int,
    "qk_head_dim": positive_int,
    "qk_pos_emb_head_dim": positive_int,
    "v_head_dim": positive_int,
    "linear_num_key_heads": positive_int,
    "linear_num_value_heads": positive_int,
    "linear_key_head_dim": positive_int,
    "linear_value_head_dim": positive_int,
    "linear_conv_kernel_dim": positive_int,
}


@dataclass(frozen=True)
class Settled:
    """A flag that changes nothing here. Start-up prints why. `only` limits its values."""

    why: str
    parse: Parse = None
    only: tuple[Any, ...] = ()
    many: bool = False


_OWN_ATTENTION = "attention runs on our own choice of kernels, with an fp32 softmax"
_NO_AUXILIARY_LOSS = "the router has no auxiliary loss"
_ALWAYS_PACKED = "sequences are always packed"
_FIXED_LOG = "every step logs the same metrics, with its times and its throughput"
_NO_STRAGGLERS = "a rank that is lost is named, and a slow one is waited for"
_NO_LOADER = "there is no pretraining data loader"
_NO_RANDOMNESS = "the weights are loaded, and there is no dropout"
_OWN_GRAPHS = "decode graphs are recorded as they are needed, and kept"
_CACHE_IS_FREED = "the KV cache is on the device, and is freed for training"
_MODELS_TOKENIZER = "the tokenizer is the Hugging Face model's"
_TORCH_DIST = "checkpoints are torch_dist, and every tensor must be there"

SETTLED = {
    "attention_backend": Settled(_OWN_ATTENTION, text),
    "attention_softmax_in_fp32": Settled(_OWN_ATTENTION),
    "no_masked_softmax_fusion": Settled(_OWN_ATTENTION),
    "use_flash_attn": Settled(_OWN_ATTENTION),
    "no_rope_fusion": Settled("RoPE runs on our own kernel"),
    "rl_use_sequence_packing": Settled(_ALWAYS_PACKED),
    "rl_sequence_packing_algo": Settled(_ALWAYS_PACKED, text),
    "calculate_per_token_loss": Settled("--loss-aggregation decides, by default per token"),
    "use_mcore_models": Settled("the model is always megatron-core's"),
    "perform_rl_step": Settled("every step is an RL step"),
    "use_pytorch_profiler": Settled("--profile always uses torch's profiler"),
    # Experts
    "expert_tensor_parallel_size": Settled("an expert is never split", positive_int, (1,)),
    "moe_token_dispatcher_type": Settled("it is the one for packed sequences", text, ("alltoall",)),
    "moe_token_drop_policy": Settled("experts have no capacity, so no token is dropped", text),
    "moe_router_bias_update_rate": Settled("the router's bias stays frozen", real, (0.0,)),
    "moe_aux_loss_coeff": Settled(_NO_AUXILIARY_LOSS, real, (0.0,)),
    "moe_router_load_balancing_type": Settled(_NO_AUXILIARY_LOSS, text, ("none",)),
    # Logs
    "log_interval": Settled(_FIXED_LOG, positive_int),
    "tensorboard_log_interval": Settled(_FIXED_LOG, positive_int),
    "timing_log_level": Settled(_FIXED_LOG, whole_number),
    "timing_log_option": Settled(_FIXED_LOG, text),
    "log_timers_to_tensorboard": Settled(_FIXED_LOG),
    "log_throughput": Settled(_FIXED_LOG),
    "log_progress": Settled(_FIXED_LOG),
    "log_params_norm": Settled(_FIXED_LOG),
    "log_num_zeros_in_grad": Settled(_FIXED_LOG),
    "log_straggler": Settled(_NO_STRAGGLERS),
    "disable_straggler_on_startup": Settled(_NO_STRAGGLERS),
    "straggler_minmax_count": Settled(_NO_STRAGGLERS, positive_int),
    # Data, weights and checkpoints
    "mock_data": Settled(_NO_LOADER),
    "data_cache_path": Settled(_NO_LOADER, text),
    "no_create_attention_mask_in_dataloader": Settled(_NO_LOADER),
    "tokenizer_type": Settled(_MODELS_TOKENIZER, text, ("HuggingFaceTokenizer",)),
    "no_use_tokenizer_model_from_checkpoint_args": Settled(_MODELS_TOKENIZER),
    "te_rng_tracker": Settled(_NO_RANDOMNESS),
    "data_parallel_random_init": Settled(_NO_RANDOMNESS),
    "ckpt_format": Settled(_TORCH_DIST, text, ("torch_dist",)),
    "dist_ckpt_strictness": Settled(_TORCH_DIST, text),
    "finetune": Settled(
        "a run starts with a new optimizer, and resumes if --save has a checkpoint"
    ),
    # Generation
    "rl_persist_cuda_graphs": Settled(_OWN_GRAPHS),
    "inference_dynamic_batching_num_cuda_graphs": Settled(_OWN_GRAPHS, positive_int),
    "inference_dynamic_batching_unified_memory_level": Settled(_CACHE_IS_FREED, whole_number),
    "rl_kv_cache_management_mode": Settled(_CACHE_IS_FREED, text),
    "empty_unused_memory_level": Settled(_CACHE_IS_FREED, whole_number),
    "refit_method": Settled("weights are synced over the devices' own backend", text),
}


def offloaded_fraction(given: Mapping[str, Any]) -> float:
    """The default is all, as in Megatron-LM's flags. In megatron-core's config it is nothing."""
    return given.get("optimizer_offload_fraction", 1.0) if "optimizer_cpu_offload" in given else 0.0


def overrides_for(target: Target, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments that the given flags add to one of megatron-core's configs."""
    return {
        entry.field: given[name] if entry.parse else entry.sets
        for name, entry in PASS_THROUGH.items()
        if name in given and target in entry.targets
    }
