"""Megatron's layer spec, with our few modules in it."""

from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megatron_rl.backends.megatron.model import layers


def block_spec(config: TransformerConfig, count: int) -> TransformerBlockSubmodules:
    if config.transformer_impl == "transformer_engine":
        spec = get_gpt_layer_with_transformer_engine_spec(
            num_experts=config.num_moe_experts,
            moe_grouped_gemm=config.moe_grouped_gemm,
            qk_layernorm=config.qk_layernorm,
        )
    else:
        spec = _local_layer_spec(config)
    spec.submodules.self_attention.submodules.core_attention = layers.FlatAttention
    return TransformerBlockSubmodules(layer_specs=[spec] * count, layer_norm=layers.RMSNorm)


def _local_layer_spec(config: TransformerConfig) -> Any:
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts, normalization="RMSNorm")
    layer = spec.submodules
    attention, mlp = layer.self_attention.submodules, _submodules(layer.mlp)
    if config.num_moe_experts:
        mlp = _submodules(mlp.experts)
        # Transformer Engine fuses no norm into experts, and checkpoints have its names.
        layer.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
    layer.input_layernorm = layer.pre_mlp_layernorm = layers.RMSNorm
    attention.linear_qkv = mlp.linear_fc1 = layers.ColumnLinear
    attention.linear_proj = mlp.linear_fc2 = layers.RowLinear
    mlp.activation_func = layers.SwiGLU
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = layers.RMSNorm
    return spec


def _submodules(spec: Any) -> Any:
    """megatron-core 0.16 describes a module by a ModuleSpec, and later releases by a partial."""
    return spec.submodules if hasattr(spec, "submodules") else spec.keywords["submodules"]
