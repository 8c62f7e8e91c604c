"""Qwen3-Next: gated delta layers among gated attention, and experts beside a gated shared one."""

from typing import Any

from megatron_rl.models.families.qwen3 import normalised_attention
from megatron_rl.models.families.qwen3_moe import mlp_or_experts
from megatron_rl.models.family import Family, UnsupportedError, layer_type, partial_rope
from megatron_rl.models.layer_specs import GatedDelta, Layer, Mixer, SharedExpert


def hybrid_mixer(config: Any, number: int, *, stored_by_head: bool) -> Mixer:
    if layer_type(config, number, "linear_attention") == "full_attention":
        return normalised_attention(config, rope_share=partial_rope(config), gated=True)
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise UnsupportedError(
            "its linear_num_key_heads does not divide its linear_num_value_heads"
        )
    return GatedDelta(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
        stored_by_head=stored_by_head,
    )


def gated_shared_expert(config: Any) -> SharedExpert:
    size = config.shared_expert_intermediate_size
    return SharedExpert(ffn_size=size, name="shared_expert", gate="shared_expert_gate")


def layer(config: Any, number: int) -> Layer:
    return Layer(
        hybrid_mixer(config, number, stored_by_head=True),
        mlp_or_experts(config, number, gated_shared_expert(config)),
    )


FAMILY = Family(
    model_types=("qwen3_next",),
    architectures=("Qwen3NextForCausalLM",),
    layer=layer,
    zero_centred_norms=True,
    untrained=lambda config: ("mtp.",),
)
