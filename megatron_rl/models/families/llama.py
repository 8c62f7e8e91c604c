"""Llama 2 and 3, and the models in their form, such as SmolLM2."""

from typing import Any

from megatron_rl.models.family import Family, attention
from megatron_rl.models.layer_specs import MLP, Layer


def layer(config: Any, number: int) -> Layer:
    return Layer(
        attention(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias),
        MLP(ffn_size=config.intermediate_size, bias=config.mlp_bias),
    )


FAMILY = Family(model_types=("llama",), architectures=("LlamaForCausalLM",), layer=layer)
