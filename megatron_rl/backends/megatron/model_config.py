"""Megatron's TransformerConfig, from a model's architecture and a run's settings."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from megatron_rl.backends.megatron.architecture import Architecture
from megatron_rl.backends.megatron.topology import Topology
from megatron_rl.config import Config
from megatron_rl.megatron_flags import overrides_for


def transformer_config(model: Architecture, config: Config, topology: Topology) -> Any:
    layout = config.layout
    dtype = torch.bfloat16 if config.model.bf16 else torch.float32
    uses_te = config.model.transformer_impl == "transformer_engine"
    on_gpu = topology.device.type == "cuda"
    fusions = {
        "bias_activation_fusion": on_gpu,
        "use_te_activation_func": not on_gpu,  # Takes the activation from the layer spec.
        "bias_dropout_fusion": on_gpu,
        "apply_rope_fusion": uses_te,
        # The output layer is Megatron's own under either impl, and asks for Apex's kernel.
        "gradient_accumulation_fusion": on_gpu
        and bool(find_spec("fused_weight_gradient_mlp_cuda")),
    }
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_size,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_epsilon,
        qk_layernorm=model.qk_norm,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=model.other_biases,
        add_qkv_bias=model.qkv_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=config.model.bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        perform_initialization=False,
        transformer_impl="transformer_engine" if uses_te else "local",
        tensor_model_parallel_size=topology.tp.size,
        pipeline_model_parallel_size=topology.pp.size,
        sequence_parallel=layout.sequence_parallel and topology.tp.size > 1,
        recompute_granularity=layout.recompute_granularity,
        recompute_method=layout.recompute_method,
        recompute_num_layers=layout.recompute_num_layers,
        recompute_modules=list(layout.recompute_modules or ["core_attn"]),
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # Checked against variable lengths, even if dense.
        calculate_per_token_loss=True,  # Megatron then sums gradients, and rescales nothing.
        **fusions | overrides_for("transformer", config.megatron),
    )


def for_inference(config: TransformerConfig, **changes: Any) -> TransformerConfig:
    return replace(
        config,
        recompute_granularity=None,
        recompute_method=None,
        recompute_num_layers=None,
        distribute_saved_activations=False,
        gradient_accumulation_fusion=False,
        **changes,
    )


def decoding_config(model: Architecture, config: Config, topology: Topology) -> TransformerConfig:
    generating = replace(config, layout=config.generator_layout)
    # These two fusions compile anew for each batch size.
    return for_inference(
        transformer_config(model, generating, topology),
        bias_activation_fusion=False,
        bias_dropout_fusion=False,
    )


def padded_vocab_size(model: Architecture, config: Config, topology: Topology) -> int:
    return model.padded_vocab_size(config.model.make_vocab_size_divisible_by * topology.tp.size)
