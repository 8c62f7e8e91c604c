"""Gemma 3: a norm on each side of every block, GeGLU, and another RoPE in the sliding layers."""

from typing import Any

from megatron_rl.models.family import Family, UnsupportedError, attention, window_of
from megatron_rl.models.layer_specs import MLP, Layer

_NOT_COMPUTED = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
_BESIDE_THE_TEXT = ("vision_tower.", "multi_modal_projector.")


def layer(config: Any, number: int) -> Layer:
    for key in _NOT_COMPUTED:
        if value := getattr(config, key):
            raise UnsupportedError(f"its {key} is {value}, and not unset")
    window = window_of(config, number)
    mixer = attention(
        config,
        window=window,
        local_rope=window is not None,
        scale=config.query_pre_attn_scalar**-0.5,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
    )
    return Layer(mixer, MLP(ffn_size=config.intermediate_size, gelu=True), post_norms=True)


FAMILY = Family(
    model_types=("gemma3", "gemma3_text"),
    architectures=("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
    layer=layer,
    zero_centred_norms=True,
    scales_embedding=True,
    untrained=lambda config: (*_BESIDE_THE_TEXT, *(f"model.{name}" for name in _BESIDE_THE_TEXT)),
)
