"""Qwen2 and Qwen2.5, whose queries, keys and values have biases."""

from typing import Any

from megatron_rl.models.family import Family, attention, window_of
from megatron_rl.models.layer_specs import MLP, Layer


def layer(config: Any, number: int) -> Layer:
    return Layer(
        attention(config, window=window_of(config, number), qkv_bias=True),
        MLP(ffn_size=config.intermediate_size),
    )


FAMILY = Family(model_types=("qwen2",), architectures=("Qwen2ForCausalLM",), layer=layer)
