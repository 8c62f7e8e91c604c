"""Gemma 4: Gemma 3's norms, wider heads in the full layers, and perhaps experts beside each MLP."""

from typing import Any

from megatron_rl.models.family import Family, UnsupportedError, attention, layer_config, window_of
from megatron_rl.models.layer_specs import MLP, Experts, Layer, SharedExpert

_NOT_COMPUTED = {
    "hidden_size_per_layer_input": "an embedding for each layer",
    "num_kv_shared_layers": "layers that read another's keys and values",
}
_BESIDE_THE_TEXT = ("vision_tower", "embed_vision", "audio_tower", "embed_audio")


def layer(config: Any, number: int) -> Layer:
    for key, what in _NOT_COMPUTED.items():
        if value := getattr(config, key):
            raise UnsupportedError(f"its {key} is {value}, which asks for {what}")
    if config.use_bidirectional_attention == "all":  # "vision" leaves text causal.
        raise UnsupportedError("its use_bidirectional_attention is 'all'")
    window = window_of(config, number)
    mixer = attention(
        layer_config(config, number),
        window=window,
        local_rope=window is not None,
        scale=1.0,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        value_norm=True,
        values_from_keys=config.attention_k_eq_v and window is None,
    )
    mlp = MLP(ffn_size=config.intermediate_size, gelu=True)
    own = experts(config) if config.enable_moe_block else mlp
    return Layer(mixer, own, post_norms=True, scales_output=True)


def experts(config: Any) -> Experts:
    return Experts(
        count=config.num_experts,
        top_k=config.top_k_experts,
        ffn_size=config.moe_intermediate_size,
        gelu=True,
        shared=SharedExpert(ffn_size=config.intermediate_size, name="mlp"),
        branch_norms=True,
        block="",
        router="router.proj",
        always_fused=True,
    )


FAMILY = Family(
    model_types=("gemma4", "gemma4_text"),
    architectures=("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
    layer=layer,
    scales_embedding=True,
    logit_cap=lambda config: config.final_logit_softcapping,
    untrained=lambda config: tuple(f"model.{name}." for name in _BESIDE_THE_TEXT),
)
