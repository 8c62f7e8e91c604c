"""SmolLM3: Llama's layers, of which every fourth goes without RoPE."""

from typing import Any

from megatron_rl.models.family import Family, attention, window_of
from megatron_rl.models.layer_specs import MLP, Layer


def layer(config: Any, number: int) -> Layer:
    mixer = attention(
        config,
        rope_share=config.no_rope_layers[number],  # Despite its name, 1 means RoPE.
        window=window_of(config, number),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )
    return Layer(mixer, MLP(ffn_size=config.intermediate_size, bias=config.mlp_bias))


FAMILY = Family(model_types=("smollm3",), architectures=("SmolLM3ForCausalLM",), layer=layer)
