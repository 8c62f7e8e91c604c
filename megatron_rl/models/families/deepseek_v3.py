"""DeepSeek-V3 and R1, and Moonlight and Kimi K2 in their form."""

import math
from typing import Any

from megatron_rl.models.family import Family, UnsupportedError, check_unread
from megatron_rl.models.layer_specs import MLP, Experts, LatentAttention, Layer, SharedExpert


def dense_then_experts(config: Any, number: int) -> MLP | Experts:
    if number < config.first_k_dense_replace:
        return MLP(ffn_size=config.intermediate_size)
    return sigmoid_experts(config)


def sigmoid_experts(config: Any) -> Experts:
    check_unread(config, scoring_func="sigmoid", moe_layer_freq=1)
    if not config.norm_topk_prob:
        raise UnsupportedError("its norm_topk_prob is false, and Megatron normalises all sigmoids")
    shared = config.moe_intermediate_size * config.n_shared_experts
    return Experts(
        count=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        ffn_size=config.moe_intermediate_size,
        scale=config.routed_scaling_factor,
        sigmoid=True,
        groups=(config.n_group, config.topk_group) if config.topk_group != config.n_group else None,
        shared=SharedExpert(ffn_size=shared, name="shared_experts") if shared else None,
    )


def multi_token_layers(config: Any) -> tuple[str, ...]:
    """They are stored as further layers, after the model's last."""
    first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 1)
    return tuple(f"model.layers.{number}." for number in range(first, first + count))


def layer(config: Any, number: int) -> Layer:
    return Layer(latent_attention(config), dense_then_experts(config, number))


def latent_attention(config: Any) -> LatentAttention:
    if config.num_key_value_heads != config.num_attention_heads:
        raise UnsupportedError("its num_key_value_heads differs from its num_attention_heads")
    return LatentAttention(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_rank=config.kv_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        scale=_softmax_scale(config),
        interleaved=config.rope_interleave,
        bias=config.attention_bias,
        norm_epsilon=1e-6,  # The latents' norms do not follow rms_norm_eps.
    )


def _softmax_scale(config: Any) -> float:
    """Here YaRN sharpens the whole score, and not only its rotated part."""
    rope = config.rope_parameters
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim") or rope["factor"] <= 1:
        return scale
    return scale * (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2


FAMILY = Family(
    model_types=("deepseek_v3",),
    architectures=("DeepseekV3ForCausalLM",),
    layer=layer,
    untrained=multi_token_layers,
)
