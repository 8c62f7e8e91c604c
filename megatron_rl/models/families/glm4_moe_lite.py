"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list that says which of them have experts."""

from typing import Any

from megatron_rl.models.families.deepseek_v3 import (
    latent_attention,
    multi_token_layers,
    sigmoid_experts,
)
from megatron_rl.models.family import Family, UnsupportedError
from megatron_rl.models.layer_specs import MLP, Layer


def layer(config: Any, number: int) -> Layer:
    is_sparse = config.mlp_layer_types[number] == "sparse"
    # transformers reads only the list, and vLLM only this number.
    first = getattr(config, "first_k_dense_replace", None)
    if first is not None and is_sparse != (number >= first):
        raise UnsupportedError(
            f"its first_k_dense_replace of {first} disagrees with its mlp_layer_types"
        )
    mlp = sigmoid_experts(config) if is_sparse else MLP(ffn_size=config.intermediate_size)
    return Layer(latent_attention(config), mlp)


FAMILY = Family(
    model_types=("glm4_moe_lite",),
    architectures=("Glm4MoeLiteForCausalLM",),
    layer=layer,
    untrained=multi_token_layers,
)
