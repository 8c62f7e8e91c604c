"""The table of the flags of Megatron-LM and slime that are understood beside our own."""

from collections.abc import Mapping
from typing import Any, TypeVar

from megatron_rl.config.peer_kinds import (
    GENERATOR_PP,
    GENERATOR_TP,
    ArchitectureFlag,
    CompanionFlag,
    IgnoredFlag,
    MappedFlag,
    PassThrough,
    PeerFlag,
    Target,
    converted,
    engine_layout,
    in_steps,
    layer_pattern,
    router_dtype,
    update_size,
)
from megatron_rl.config.settings import (
    fraction,
    path,
    positive,
    positive_int,
    real,
    text,
    whole_number,
)

_Kind = TypeVar("_Kind")

_TRANSFORMER: tuple[Target, ...] = ("transformer",)
_OPTIMIZER: tuple[Target, ...] = ("optimizer",)
_DDP: tuple[Target, ...] = ("ddp",)
_GENERATOR_EP = "rl_inference_expert_model_parallel_size"
_MAX_REQUESTS = "inference_dynamic_batching_max_requests"
_TRUNCATION = "rl_importance_sampling_truncation_coef"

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
_TORCHRUN = "there is no Ray, and torchrun sets the number of ranks"
_OWN_CACHE = "there is no SGLang, and --inference-dynamic-batching-* size our engine"
_BALANCED = "tokens are always balanced over replicas and micro-batches"

# A script that has one of these was written for that peer. Mapped flags apply in this order,
# and each sees what the earlier ones have set.
ONLY_IN_SLIME: dict[str, PeerFlag] = {
    "use_dynamic_batch_size": IgnoredFlag(_ALWAYS_PACKED),
    "balance_data": IgnoredFlag(_BALANCED),
    "balance_by_flops": IgnoredFlag(_BALANCED),
    "kl_loss_type": IgnoredFlag("the KL estimator is always k3", text, ("low_var_kl", "k3")),
    "opd_type": IgnoredFlag("the teacher runs on the training ranks", text, ("megatron",)),
    "offload_rollout": IgnoredFlag("the KV cache is freed for training"),
    "use_tensorboard": IgnoredFlag("a run with --save always logs to TensorBoard"),
    "actor_num_nodes": IgnoredFlag(_TORCHRUN, positive_int),
    "actor_num_gpus_per_node": IgnoredFlag(_TORCHRUN, positive_int),
    "num_gpus_per_node": IgnoredFlag(_TORCHRUN, positive_int),
    "sglang_mem_fraction_static": IgnoredFlag(_OWN_CACHE, real),
    "sglang_cuda_graph_bs": IgnoredFlag(_OWN_CACHE, positive_int, many=True),
    "sglang_cuda_graph_max_bs": IgnoredFlag(_OWN_CACHE, positive_int),
    "sglang_server_concurrency": IgnoredFlag(_OWN_CACHE, positive_int),
    "sglang_page_size": IgnoredFlag(_OWN_CACHE, positive_int),
    "sglang_chunked_prefill_size": IgnoredFlag(_OWN_CACHE, real),
    "sglang_max_total_tokens": IgnoredFlag(_OWN_CACHE, positive_int),
    "sglang_pp_size": MappedFlag(GENERATOR_PP, positive_int),
    "rollout_num_gpus_per_engine": MappedFlag(GENERATOR_TP, positive_int, engine_layout),
    "sglang_ep_size": MappedFlag(_GENERATOR_EP, positive_int),
    "sglang_max_running_requests": MappedFlag(_MAX_REQUESTS, positive_int),
    "sglang_disable_cuda_graph": converted("decode_graphs", None, lambda *_: False),
    "num_steps_per_rollout": converted("global_batch_size", positive_int, update_size),
    "tis_clip": MappedFlag(_TRUNCATION, positive),
    "use_tis": converted(_TRUNCATION, None, lambda _, given: given.get(_TRUNCATION, 2.0)),
    "update_weight_buffer_size": converted(
        "weight_sync_bucket_mb", positive_int, lambda size, _: size / 2**20
    ),
    "wandb_group": MappedFlag("wandb_exp_name", text),
}
ONLY_IN_MEGATRON_LM: dict[str, PeerFlag] = {
    "tokenizer_model": MappedFlag("hf_checkpoint", path),
    "inference_max_seq_length": MappedFlag("seq_length", positive_int),
    "inference_max_requests": MappedFlag(_MAX_REQUESTS, positive_int),
    "cuda_graph_impl": converted("decode_graphs", text, lambda kind, _: kind != "none"),
    "rl_verify_model_weights_swap": MappedFlag("check_weight_update_equal", None),
    "train_samples": converted("train_iters", positive_int, in_steps),
    "lr_warmup_samples": converted("lr_warmup_iters", whole_number, in_steps),
    "lr_decay_samples": converted("lr_decay_iters", positive_int, in_steps),
}

PEER_FLAGS: dict[str, PeerFlag] = {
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
    "moe_router_dtype": PassThrough(_TRANSFORMER, "moe_router_dtype", router_dtype),
    # Weight decay
    "apply_wd_to_qk_layernorm": PassThrough(_OPTIMIZER, "apply_wd_to_qk_layernorm"),
    # The model's shape
    "num_layers": ArchitectureFlag(positive_int),
    "hidden_size": ArchitectureFlag(positive_int),
    "ffn_hidden_size": ArchitectureFlag(positive_int),
    "num_attention_heads": ArchitectureFlag(positive_int),
    "group_query_attention": ArchitectureFlag(),
    "num_query_groups": ArchitectureFlag(positive_int),
    "kv_channels": ArchitectureFlag(positive_int),
    "vocab_size": ArchitectureFlag(positive_int),
    "max_position_embeddings": ArchitectureFlag(positive_int),
    "swiglu": ArchitectureFlag(),
    "normalization": ArchitectureFlag(text),
    "norm_epsilon": ArchitectureFlag(real),
    "qk_layernorm": ArchitectureFlag(),
    "disable_bias_linear": ArchitectureFlag(),
    "add_qkv_bias": ArchitectureFlag(),
    "untie_embeddings_and_output_weights": ArchitectureFlag(),
    "position_embedding_type": ArchitectureFlag(text),
    "use_rotary_position_embeddings": ArchitectureFlag(),
    "no_position_embedding": ArchitectureFlag(),
    "rotary_base": ArchitectureFlag(real),
    "rotary_percent": ArchitectureFlag(real),
    "rotary_interleaved": ArchitectureFlag(),
    "use_rope_scaling": ArchitectureFlag(),
    "rope_scaling_factor": ArchitectureFlag(real),
    "hidden_dropout": ArchitectureFlag(real),
    "attention_dropout": ArchitectureFlag(real),
    "num_experts": ArchitectureFlag(positive_int),
    "moe_layer_freq": ArchitectureFlag(layer_pattern),
    "moe_ffn_hidden_size": ArchitectureFlag(positive_int),
    "moe_router_topk": ArchitectureFlag(positive_int),
    "moe_router_pre_softmax": ArchitectureFlag(),
    "moe_router_score_function": ArchitectureFlag(text),
    "moe_router_enable_expert_bias": ArchitectureFlag(),
    "moe_router_topk_scaling_factor": ArchitectureFlag(real),
    "moe_router_num_groups": ArchitectureFlag(positive_int),
    "moe_router_group_topk": ArchitectureFlag(positive_int),
    "moe_shared_expert_intermediate_size": ArchitectureFlag(positive_int),
    "moe_shared_expert_gate": ArchitectureFlag(),
    "rotary_scaling_factor": ArchitectureFlag(real),
    "mscale": ArchitectureFlag(real),
    "mscale_all_dim": ArchitectureFlag(real),
    "apply_layernorm_1p": ArchitectureFlag(),
    "attention_output_gate": ArchitectureFlag(),
    "softmax_type": ArchitectureFlag(text),
    "multi_latent_attention": ArchitectureFlag(),
    "q_lora_rank": ArchitectureFlag(positive_int),
    "kv_lora_rank": ArchitectureFlag(positive_int),
    "qk_head_dim": ArchitectureFlag(positive_int),
    "qk_pos_emb_head_dim": ArchitectureFlag(positive_int),
    "v_head_dim": ArchitectureFlag(positive_int),
    "linear_num_key_heads": ArchitectureFlag(positive_int),
    "linear_num_value_heads": ArchitectureFlag(positive_int),
    "linear_key_head_dim": ArchitectureFlag(positive_int),
    "linear_value_head_dim": ArchitectureFlag(positive_int),
    "linear_conv_kernel_dim": ArchitectureFlag(positive_int),
    # Kernels, and what every step does
    "attention_backend": IgnoredFlag(_OWN_ATTENTION, text),
    "attention_softmax_in_fp32": IgnoredFlag(_OWN_ATTENTION),
    "no_masked_softmax_fusion": IgnoredFlag(_OWN_ATTENTION),
    "use_flash_attn": IgnoredFlag(_OWN_ATTENTION),
    "no_rope_fusion": IgnoredFlag("RoPE runs on our own kernel"),
    "rl_use_sequence_packing": IgnoredFlag(_ALWAYS_PACKED),
    "rl_sequence_packing_algo": IgnoredFlag(_ALWAYS_PACKED, text),
    "calculate_per_token_loss": IgnoredFlag("--loss-aggregation decides, by default per token"),
    "use_mcore_models": IgnoredFlag("the model is always megatron-core's"),
    "perform_rl_step": IgnoredFlag("every step is an RL step"),
    "use_pytorch_profiler": IgnoredFlag("--profile always uses torch's profiler"),
    # Experts
    "expert_tensor_parallel_size": IgnoredFlag("an expert is never split", positive_int, (1,)),
    "moe_token_dispatcher_type": IgnoredFlag(
        "it is the one for packed sequences", text, ("alltoall",)
    ),
    "moe_token_drop_policy": IgnoredFlag("experts have no capacity, so no token is dropped", text),
    "moe_router_bias_update_rate": IgnoredFlag("the router's bias stays frozen", real, (0.0,)),
    "moe_aux_loss_coeff": IgnoredFlag(_NO_AUXILIARY_LOSS, real, (0.0,)),
    "moe_router_load_balancing_type": IgnoredFlag(_NO_AUXILIARY_LOSS, text, ("none",)),
    # Logs
    "log_interval": IgnoredFlag(_FIXED_LOG, positive_int),
    "tensorboard_log_interval": IgnoredFlag(_FIXED_LOG, positive_int),
    "timing_log_level": IgnoredFlag(_FIXED_LOG, whole_number),
    "timing_log_option": IgnoredFlag(_FIXED_LOG, text),
    "log_timers_to_tensorboard": IgnoredFlag(_FIXED_LOG),
    "log_throughput": IgnoredFlag(_FIXED_LOG),
    "log_progress": IgnoredFlag(_FIXED_LOG),
    "log_params_norm": IgnoredFlag(_FIXED_LOG),
    "log_num_zeros_in_grad": IgnoredFlag(_FIXED_LOG),
    "log_straggler": IgnoredFlag(_NO_STRAGGLERS),
    "disable_straggler_on_startup": IgnoredFlag(_NO_STRAGGLERS),
    "straggler_minmax_count": IgnoredFlag(_NO_STRAGGLERS, positive_int),
    # Data, weights and checkpoints
    "mock_data": IgnoredFlag(_NO_LOADER),
    "data_cache_path": IgnoredFlag(_NO_LOADER, text),
    "no_create_attention_mask_in_dataloader": IgnoredFlag(_NO_LOADER),
    "tokenizer_type": IgnoredFlag(_MODELS_TOKENIZER, text, ("HuggingFaceTokenizer",)),
    "no_use_tokenizer_model_from_checkpoint_args": IgnoredFlag(_MODELS_TOKENIZER),
    "te_rng_tracker": IgnoredFlag(_NO_RANDOMNESS),
    "data_parallel_random_init": IgnoredFlag(_NO_RANDOMNESS),
    "ckpt_format": IgnoredFlag(_TORCH_DIST, text, ("torch_dist",)),
    "dist_ckpt_strictness": IgnoredFlag(_TORCH_DIST, text),
    "finetune": IgnoredFlag(
        "a run starts with a new optimizer, and resumes if --save has a checkpoint"
    ),
    # Generation
    "rl_persist_cuda_graphs": IgnoredFlag(_OWN_GRAPHS),
    "inference_dynamic_batching_num_cuda_graphs": IgnoredFlag(_OWN_GRAPHS, positive_int),
    "inference_dynamic_batching_unified_memory_level": IgnoredFlag(_CACHE_IS_FREED, whole_number),
    "rl_kv_cache_management_mode": IgnoredFlag(_CACHE_IS_FREED, text),
    "empty_unused_memory_level": IgnoredFlag(_CACHE_IS_FREED, whole_number),
    "refit_method": IgnoredFlag("weights are synced over the devices' own backend", text),
    # Switches that go with a value
    "use_kl_loss": CompanionFlag("grpo_kl_beta"),
    "rl_inference_logprobs_is_correction": CompanionFlag(_TRUNCATION),
    "use_opd": CompanionFlag("opd_teacher_load"),
    "rl_partial_rollouts": CompanionFlag("rl_generation_lag"),
    "use_wandb": CompanionFlag("wandb_project"),
    **ONLY_IN_SLIME,
    **ONLY_IN_MEGATRON_LM,
}


def _of_kind(kind: type[_Kind]) -> dict[str, _Kind]:
    return {name: row for name, row in PEER_FLAGS.items() if isinstance(row, kind)}


PASS_THROUGH = _of_kind(PassThrough)
ARCHITECTURE = _of_kind(ArchitectureFlag)
IGNORED = _of_kind(IgnoredFlag)
COMPANIONS = _of_kind(CompanionFlag)
MAPPED = _of_kind(MappedFlag)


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
