"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list that says which of them have experts."""

from typing import Any

from megatron_rl.models.families.deepseek_v3 import (
    latent_attention,
    multi_token_layers,
    sigmoid_experts,
)
from megatron_rl.models.family import Family
from megatron_rl.models.layer_specs import MLP, Layer


def layer(config: Any, number: int) -> Layer:
    is_sparse = config.mlp_layer_types[number] == "sparse"
    mlp = sigmoid_experts(config) if is_sparse else MLP(ffn_size=config.intermediate_size)
    return Layer(latent_attention(config), mlp)


FAMILY = Family(
    model_types=("glm4_moe_lite",),
    architectures=("Glm4MoeLiteForCausalLM",),
    layer=layer,
    untrained=multi_token_layers,
)
