"""Megatron's spec for each layer, with our few modules in it."""

from collections.abc import Sequence
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megatron_rl.backends.megatron.model import layers
from megatron_rl.backends.megatron.model.attention import GroupedAttention
from megatron_rl.backends.megatron.model.gated_delta import GatedDeltaLayer
from megatron_rl.backends.megatron.model.latent_attention import LatentSelfAttention
from megatron_rl.models.layer_specs import Attention, Experts, GatedDelta, LatentAttention, Layer

_OWN_MIXERS = {LatentAttention: LatentSelfAttention, GatedDelta: GatedDeltaLayer}


def block_spec(config: TransformerConfig, own: Sequence[Layer]) -> TransformerBlockSubmodules:
    specs = [_layer_spec(config, layer) for layer in own]
    return TransformerBlockSubmodules(layer_specs=specs, layer_norm=layers.RMSNorm)


def _layer_spec(config: TransformerConfig, layer: Layer) -> Any:
    experts = layer.mlp.count if isinstance(layer.mlp, Experts) else None
    if config.transformer_impl == "transformer_engine":
        spec = get_gpt_layer_with_transformer_engine_spec(
            num_experts=experts,
            moe_grouped_gemm=config.moe_grouped_gemm,
            qk_layernorm=config.qk_layernorm,
            use_te_activation_func=config.use_te_activation_func,
        )
    else:
        spec = _local_layer_spec(config, experts)
    parts = spec.submodules
    if isinstance(layer.mixer, Attention):
        parts.self_attention.module = GroupedAttention
        parts.self_attention.params["spec"] = layer.mixer
    else:
        parts.self_attention = ModuleSpec(_OWN_MIXERS[type(layer.mixer)], {"spec": layer.mixer})
        parts.input_layernorm = layers.RMSNorm
        parts.sharded_state_dict_keys_map.pop("input_layernorm.", None)
    return spec


def _local_layer_spec(config: TransformerConfig, experts: int | None) -> Any:
    spec = get_gpt_layer_local_spec(num_experts=experts, normalization="RMSNorm")
    layer = spec.submodules
    attention, mlps = layer.self_attention.submodules, [_submodules(layer.mlp)]
    if experts:
        mlps = [_submodules(mlps[0].experts), _submodules(mlps[0].shared_experts)]
        # Transformer Engine fuses no norm into experts, and checkpoints have its names.
        layer.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
    layer.input_layernorm = layer.pre_mlp_layernorm = layers.RMSNorm
    attention.linear_qkv, attention.linear_proj = layers.ColumnLinear, layers.RowLinear
    for mlp in mlps:
        mlp.linear_fc1, mlp.linear_fc2 = layers.ColumnLinear, layers.RowLinear
        mlp.activation_func = layers.SwiGLU
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = layers.RMSNorm
    return spec


def _submodules(spec: Any) -> Any:
    """megatron-core 0.16 describes a module by a ModuleSpec, and later releases by a partial."""
    return spec.submodules if hasattr(spec, "submodules") else spec.keywords["submodules"]
