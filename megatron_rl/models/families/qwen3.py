"""Qwen3, which normalises its queries and keys."""

from typing import Any

from megatron_rl.models.family import Family, attention, window_of
from megatron_rl.models.layer_specs import MLP, Attention, Layer


def normalised_attention(config: Any, **options: Any) -> Attention:
    bias = config.attention_bias
    return attention(config, qk_norm=True, qkv_bias=bias, output_bias=bias, **options)


def layer(config: Any, number: int) -> Layer:
    return Layer(
        normalised_attention(config, window=window_of(config, number)),
        MLP(ffn_size=config.intermediate_size),
    )


FAMILY = Family(model_types=("qwen3",), architectures=("Qwen3ForCausalLM",), layer=layer)
