"""The further Megatron-LM flags that are understood, in three tables, in Megatron-LM's spelling."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from megatron_rl.config.settings import fraction, positive_int, real, text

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
    """A flag that changes nothing here. Start-up prints why. `only` is the one value it takes."""

    why: str
    parse: Parse = None
    only: Any = None


_OWN_ATTENTION = "attention runs on our own choice of kernels, with an fp32 softmax"
_NO_AUXILIARY_LOSS = "the router has no auxiliary loss"
_ALWAYS_PACKED = "sequences are always packed"

SETTLED = {
    "attention_backend": Settled(_OWN_ATTENTION, text),
    "attention_softmax_in_fp32": Settled(_OWN_ATTENTION),
    "no_masked_softmax_fusion": Settled(_OWN_ATTENTION),
    "use_flash_attn": Settled(_OWN_ATTENTION),
    "no_rope_fusion": Settled("RoPE runs on our own kernel"),
    "rl_use_sequence_packing": Settled(_ALWAYS_PACKED),
    "use_dynamic_batch_size": Settled(_ALWAYS_PACKED),
    "calculate_per_token_loss": Settled("--loss-aggregation decides, by default per token"),
    "use_mcore_models": Settled("the model is always megatron-core's"),
    "perform_rl_step": Settled("every step is an RL step"),
    "log_interval": Settled("every step is logged", positive_int, 1),
    "expert_tensor_parallel_size": Settled("an expert is never split", positive_int, 1),
    "moe_token_dispatcher_type": Settled("it is the one for packed sequences", text, "alltoall"),
    "moe_router_bias_update_rate": Settled("the router's bias stays frozen", real, 0.0),
    "moe_aux_loss_coeff": Settled(_NO_AUXILIARY_LOSS, real, 0.0),
    "moe_router_load_balancing_type": Settled(_NO_AUXILIARY_LOSS, text, "none"),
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
