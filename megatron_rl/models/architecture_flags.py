"""A model in the words of Megatron-LM's flags, against which a pasted script is checked."""

from collections.abc import Iterator, Mapping
from typing import Any

from megatron_rl.config.peer_kinds import layers_with_experts
from megatron_rl.config.settings import flag_name
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import Attention, GatedDelta, LatentAttention
from megatron_rl.util.problems import refuse

_TRUE_EITHER_WAY = (
    "group_query_attention",
    "use_rotary_position_embeddings",
    "no_position_embedding",
)
_CLAIMS = {"True": "", "False": " turned off"}
_TRUTHS = {"True": "needs it", "False": "goes without it", "None": "goes without it"}
_LATENT_FLAGS = {
    "q_lora_rank": "query_rank",
    "kv_lora_rank": "latent_rank",
    "qk_head_dim": "plain_dim",
    "qk_pos_emb_head_dim": "rope_dim",
    "v_head_dim": "value_dim",
}
_DELTA_FLAGS = {
    "linear_num_key_heads": "key_heads",
    "linear_num_value_heads": "value_heads",
    "linear_key_head_dim": "key_dim",
    "linear_value_head_dim": "value_dim",
    "linear_conv_kernel_dim": "conv_width",
}


def check_flags(model: Architecture, given: Mapping[str, Any]) -> None:
    refuse(_disagreements(model, given))


def _disagreements(model: Architecture, given: Mapping[str, Any]) -> Iterator[str]:
    for name in () if model.experts else given:
        if name.startswith("moe_") or name == "num_experts":
            yield f"{flag_name(name)} is for a model with experts; remove the flag"
    if model.experts and (pattern := given.get("moe_layer_freq")):
        marks = [int(layer in model.expert_layers) for layer in range(model.layers)]
        if layers_with_experts(pattern, model.layers) != marks:
            yield (
                f"--moe-layer-freq disagrees with the model, which has experts in {sum(marks)} of "
                f"{model.layers} layers, from layer {marks.index(1)} on; remove the flag"
            )
    is_stretched = model.rope.parameters.get("factor", 1) > 1
    for name, actual in as_flags(model).items():
        says_nothing = given.get(name) is False and name in _TRUE_EITHER_WAY
        says_nothing |= name.startswith("mscale") and not is_stretched
        if name in given and given[name] != actual and not says_nothing:
            claim = flag_name(name) + _CLAIMS.get(str(given[name]), f" {given[name]}")
            truth = _TRUTHS.get(str(actual), f"has {actual}")
            yield f"{claim} disagrees with the model, which {truth}; remove the flag"


def as_flags(model: Architecture) -> dict[str, Any]:
    """A flag is left out where its value changes nothing for this model.

    Checkpoints store these values to recognise their model, so they must never change.
    """
    rope = model.rope.parameters
    latent, delta = model.part(LatentAttention), model.part(GatedDelta)
    return {
        **_expert_flags(model),
        "num_layers": model.layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.ffn_size,
        **_attention_flags(model),
        "multi_latent_attention": latent is not None,
        **{flag: latent and getattr(latent, field) for flag, field in _LATENT_FLAGS.items()},
        **{flag: delta and getattr(delta, field) for flag, field in _DELTA_FLAGS.items()},
        "vocab_size": model.vocab_size,
        "max_position_embeddings": model.max_positions,
        "swiglu": not (model.has_gelu or (model.experts and model.experts.clamp)),
        "normalization": "RMSNorm",
        "norm_epsilon": model.norm_epsilon,
        "apply_layernorm_1p": model.zero_centred_norms,
        "disable_bias_linear": not model.mlp_bias,
        "untie_embeddings_and_output_weights": not model.tied,
        "position_embedding_type": "rope",
        "use_rotary_position_embeddings": True,
        "no_position_embedding": True,
        "rotary_base": rope["rope_theta"],
        "rotary_percent": rope.get("partial_rotary_factor", 1.0),
        "rotary_interleaved": False,
        "use_rope_scaling": rope["rope_type"] == "llama3",
        "rope_scaling_factor": rope.get("factor", 1.0),
        "rotary_scaling_factor": rope.get("factor", 1.0),
        "mscale": rope.get("mscale", 1.0),
        "mscale_all_dim": rope.get("mscale_all_dim"),
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }


def _attention_flags(model: Architecture) -> dict[str, Any]:
    if latent := model.part(LatentAttention):
        return {
            "num_attention_heads": latent.heads,
            "qk_layernorm": True,  # Megatron's name for the latents' norms.
            "attention_output_gate": False,
        }
    if (attention := model.part(Attention)) is None:
        return {}
    return {
        "num_attention_heads": attention.heads,
        "group_query_attention": True,  # With as many groups as heads, it is still right.
        "num_query_groups": attention.kv_heads,
        "kv_channels": attention.head_dim,
        "qk_layernorm": attention.qk_norm,
        "add_qkv_bias": attention.qkv_bias,
        "attention_output_gate": attention.gated,
        "softmax_type": "learnable" if attention.sinks else "vanilla",
    }


def _expert_flags(model: Architecture) -> dict[str, Any]:
    if (experts := model.experts) is None:
        return {}
    shared, (groups, used) = experts.shared, experts.groups or (1, 1)
    return {
        "num_experts": experts.count,
        "moe_ffn_hidden_size": experts.ffn_size,
        "moe_router_topk": experts.top_k,
        **({} if experts.sigmoid else {"moe_router_pre_softmax": not experts.normalises}),
        "moe_router_score_function": "sigmoid" if experts.sigmoid else "softmax",
        "moe_router_enable_expert_bias": experts.sigmoid,
        "moe_router_topk_scaling_factor": experts.scale,
        "moe_router_num_groups": groups,
        "moe_router_group_topk": used,
        "moe_shared_expert_intermediate_size": shared and shared.ffn_size,
        "moe_shared_expert_gate": bool(shared and shared.gate),
    }
