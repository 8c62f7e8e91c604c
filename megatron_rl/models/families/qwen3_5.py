"""Qwen3.5, dense or with experts: Qwen3-Next's layers, stored beside a vision tower.

Its RoPE has three axes for images. A text token has one position on all three, which is plain RoPE.
"""

from typing import Any

from megatron_rl.models.families.qwen3_next import gated_shared_expert, hybrid_mixer
from megatron_rl.models.families.qwen3_vl import QwenVision
from megatron_rl.models.family import Family
from megatron_rl.models.layer_specs import MLP, Experts, Layer


def layer(config: Any, number: int) -> Layer:
    mixer = hybrid_mixer(config, number, stored_by_head=False)
    if "moe" not in config.model_type:
        return Layer(mixer, MLP(ffn_size=config.intermediate_size))
    experts = Experts(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        ffn_size=config.moe_intermediate_size,
        shared=gated_shared_expert(config),
    )
    return Layer(mixer, experts)


FAMILY = Family(
    model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    architectures=(
        "Qwen3_5ForCausalLM",
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeForConditionalGeneration",
    ),
    layer=layer,
    zero_centred_norms=True,
    untrained=lambda config: ("mtp.", "model.visual."),
    vision=QwenVision,
)
