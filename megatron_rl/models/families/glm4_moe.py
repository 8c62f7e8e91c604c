"""GLM-4.5 and its successors: DeepSeek-V3's experts, under attention with partial RoPE."""

from typing import Any

from megatron_rl.models.families.deepseek_v3 import dense_then_experts, multi_token_layers
from megatron_rl.models.family import Family, attention, partial_rope
from megatron_rl.models.layer_specs import Layer


def layer(config: Any, number: int) -> Layer:
    mixer = attention(
        config,
        rope_share=partial_rope(config),
        qkv_bias=config.attention_bias,
        qk_norm=config.use_qk_norm,
    )
    return Layer(mixer, dense_then_experts(config, number))


FAMILY = Family(
    model_types=("glm4_moe",),
    architectures=("Glm4MoeForCausalLM",),
    layer=layer,
    untrained=multi_token_layers,
)
