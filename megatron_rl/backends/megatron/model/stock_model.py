"""A GPTModel that a user has built."""

import math
from pathlib import Path
from typing import Any

import torch

from megatron_rl.backends.megatron.model.topology import Model, Topology, chunks_of
from megatron_rl.backends.megatron.parameters import local_parameters, parameter_specs
from megatron_rl.backends.megatron.weights.loading import load_weights
from megatron_rl.config import ModelConfig, ModelSettings
from megatron_rl.errors import InputError
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import Attention
from megatron_rl.models.limits import LengthLimit
from megatron_rl.models.source import ModelSource

# Options that change what a layer computes, at the values that turn them off. Some are newer than
# the oldest megatron-core that is supported.
_OFF = {
    **dict.fromkeys(["activation_func_clamp_value", "moe_latent_size", "mtp_num_layers"]),
    **dict.fromkeys(["experimental_attention_variant", "moe_input_jitter_eps", "fp8", "fp4"]),
    **dict.fromkeys(["apply_residual_connection_post_layernorm", "attention_output_gate"], False),
    **dict.fromkeys(["multi_latent_attention", "qk_l2_norm", "use_mup"], False),
    **dict.fromkeys(["moe_router_enable_expert_bias", "moe_router_force_load_balancing"], False),
    "glu_linear_offset": 0,
    "softmax_type": "vanilla",
}


def load_hf_weights(model: Model, hf_checkpoint: str | Path) -> None:
    """Fills this rank's part of a GPTModel. Call it before building the optimizer."""
    source, chunks = ModelSource(hf_checkpoint), chunks_of(model)
    architecture = Architecture.of(source)
    for chunk in chunks:
        _check_agreement(chunk, architecture)
    load_weights(chunks, architecture, source)


def is_stock(model: Any) -> bool:
    """Returns whether the user built the model, rather than getting it from `load_hf_model`."""
    return not hasattr(model, "origin")


def settings_of(chunks: list[Any], architecture: Architecture) -> ModelSettings:
    """Returns the settings that would have built a model like this one."""
    model = chunks[0]
    for chunk in chunks if is_stock(model) else ():
        _check_agreement(chunk, architecture)
    uses_te = any("layer_norm_weight" in name for name, _ in model.named_parameters())
    return ModelSettings(
        model=ModelConfig(
            bf16=model.config.params_dtype == torch.bfloat16,
            transformer_impl="transformer_engine" if uses_te else "local",
        ),
        layout=Topology.of(chunks).layout,
    )


def length_limit(architecture: Architecture) -> LengthLimit:
    """A user's model need not have the checkpoint's window, so no sequence may pass it."""
    window = next(filter(None, architecture.windows), None)
    return LengthLimit("sliding_window", window) if window else architecture.length_limit


def _plain_attention(architecture: Architecture) -> Attention:
    """Returns the model's attention, if `_check_agreement` knows every part of the model."""
    mixers, experts = [layer.mixer for layer in architecture.layer_specs], architecture.experts
    plain = [mixer for mixer in mixers if isinstance(mixer, Attention)]
    unchecked = {
        "latent attention or gated delta layers": len(plain) < len(mixers),
        "attention gates or sinks": any(mixer.gated or mixer.sinks for mixer in plain),
        "a vision tower": architecture.vision,
        "layers without RoPE": not all(mixer.rope_dim for mixer in plain),
        "norms after its blocks": any(layer.post_norms for layer in architecture.layer_specs),
        "a norm over all its heads": any(mixer.norm_spans_heads for mixer in plain),
        "YaRN": architecture.rope.parameters["rope_type"] == "yarn",
        "shared experts or a sigmoid router": experts and (experts.shared or experts.sigmoid),
        "dense layers among its experts": not architecture.has_alike_layers,
        "biases in only one of its attention's output and its MLP": any(
            mixer.output_bias != architecture.mlp_bias for mixer in plain
        ),
    }
    for part in filter(unchecked.get, unchecked):
        raise InputError(
            f"the checkpoint has {part}, for which your own GPTModel cannot be checked against "
            "it; build the model with load_hf_model"
        )
    return plain[0]


def _check_agreement(model: Any, architecture: Architecture) -> None:
    """The generator follows the Hugging Face config, so the two must compute the same."""
    config, size = model.config, Topology.of(model).tp.size
    attention = _plain_attention(architecture)
    needed = {
        "num_layers": architecture.layers,
        "num_attention_heads": attention.heads,
        "num_query_groups": attention.kv_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": architecture.norm_epsilon,
        "layernorm_zero_centered_gamma": False,
        "activation_func": torch.nn.functional.silu,
        "rotary_interleaved": False,
        "qk_layernorm": attention.qk_norm,
        "add_bias_linear": architecture.mlp_bias,
        "fp16": False,
    }
    if experts := architecture.experts:
        needed |= {"moe_router_topk": experts.top_k, "expert_tensor_parallel_size": 1}
        needed |= {"moe_router_pre_softmax": not experts.normalises}
        needed |= {"moe_router_score_function": "softmax", "moe_apply_probs_on_input": False}
        unset = ["expert_capacity_factor", "router_topk_scaling_factor", "router_group_topk"]
        needed |= {f"moe_{name}": None for name in unset}
    pairs = {name: (getattr(config, name), value) for name, value in needed.items()}
    pairs |= {name: (getattr(config, name, off), off) for name, off in _OFF.items()}
    pairs["mtp_num_layers"] = (config.mtp_num_layers or None, None)
    pairs["no_rope_freq"] = (config.no_rope_freq if any(config.no_rope_freq or ()) else None, None)
    scale = attention.head_dim**-0.5
    if not math.isclose(config.softmax_scale or scale, scale, rel_tol=1e-6):
        pairs["softmax_scale"] = (config.softmax_scale, scale)
    # No sequence is longer than the model's limit, so a window that covers it changes nothing.
    if config.window_size and 0 <= config.window_size[0] < length_limit(architecture).tokens - 1:
        pairs["window_size"] = (config.window_size, None)
    pairs["add_qkv_bias"] = (config.add_qkv_bias or config.add_bias_linear, attention.qkv_bias)
    pairs["position_embedding_type"] = (model.position_embedding_type, "rope")
    tied = (model.share_embeddings_and_output_weights, architecture.tied)
    pairs["share_embeddings_and_output_weights"] = tied
    pairs["vocab_size"] = (model.vocab_size, max(model.vocab_size, architecture.vocab_size))
    for name, (found, value) in pairs.items():
        if found != value:
            raise InputError(f"the GPTModel's {name} is {found}, but the checkpoint needs {value}")

    rotary, expected = model.rotary_pos_emb, architecture.rope.frequencies
    found = rotary.inv_freq.cpu() / (rotary.seq_len_interpolation_factor or 1)
    if found.shape != expected.shape or not torch.allclose(found, expected, rtol=1e-4, atol=0):
        raise InputError(
            f"the GPTModel's RoPE is not the checkpoint's ({dict(architecture.rope.parameters)}); "
            "check rotary_base, rotary_percent and the scaling"
        )
    specs = parameter_specs(architecture)
    for name, parameter in local_parameters(model).items():
        if name not in specs:
            raise InputError(f"the GPTModel has {name}, for which the checkpoint has no place")
        if parameter.shape != (shape := specs[name].shard_shape(size, model.vocab_size)):
            raise InputError(f"the GPTModel's {name} is {tuple(parameter.shape)}, not {shape}")
