"""Qwen3's mixtures of experts."""

from typing import Any

from megatron_rl.models.families.qwen3 import normalised_attention
from megatron_rl.models.family import Family
from megatron_rl.models.layer_specs import MLP, Experts, Layer, SharedExpert


def mlp_or_experts(config: Any, number: int, shared: SharedExpert | None = None) -> MLP | Experts:
    is_due = (number + 1) % config.decoder_sparse_step == 0
    if number in config.mlp_only_layers or not (config.num_experts and is_due):
        return MLP(ffn_size=config.intermediate_size)
    return Experts(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        ffn_size=config.moe_intermediate_size,
        normalises=config.norm_topk_prob,
        shared=shared,
    )


def layer(config: Any, number: int) -> Layer:
    return Layer(
        normalised_attention(config, window=config.sliding_window), mlp_or_experts(config, number)
    )


FAMILY = Family(model_types=("qwen3_moe",), architectures=("Qwen3MoeForCausalLM",), layer=layer)
