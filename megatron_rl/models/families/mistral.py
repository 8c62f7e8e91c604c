"""Mistral, whose window is the same in every layer."""

from typing import Any

from megatron_rl.models.family import Family, attention
from megatron_rl.models.layer_specs import MLP, Layer


def layer(config: Any, number: int) -> Layer:
    return Layer(
        attention(config, window=config.sliding_window), MLP(ffn_size=config.intermediate_size)
    )


FAMILY = Family(model_types=("mistral",), architectures=("MistralForCausalLM",), layer=layer)
