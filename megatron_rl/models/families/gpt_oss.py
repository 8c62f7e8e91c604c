"""gpt-oss: attention with sinks, a window in every other layer, and biased, clamped experts."""

from typing import Any

from megatron_rl.models.family import Family, UnsupportedError, attention, window_of
from megatron_rl.models.layer_specs import CLAMPED_GATE_SLOPE, Experts, Layer


def layer(config: Any, number: int) -> Layer:
    if (alpha := getattr(config, "swiglu_alpha", CLAMPED_GATE_SLOPE)) != CLAMPED_GATE_SLOPE:
        raise UnsupportedError(
            f"its swiglu_alpha is {alpha}, and Megatron's is always {CLAMPED_GATE_SLOPE}"
        )
    bias, window = config.attention_bias, window_of(config, number)
    experts = Experts(
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        ffn_size=config.intermediate_size,
        bias=True,
        clamp=getattr(config, "swiglu_limit", 7.0),
        router="router",
        stored_transposed=True,
    )
    mixer = attention(config, window=window, qkv_bias=bias, output_bias=bias, sinks=True)
    return Layer(mixer, experts)


FAMILY = Family(model_types=("gpt_oss",), architectures=("GptOssForCausalLM",), layer=layer)
