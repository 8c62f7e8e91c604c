"""A model's parameters, under names that no layout or choice of layers changes.

Each kind of mixer and MLP has a table from Megatron's names to Hugging Face's.

Here every Hugging Face tensor is a vector, or a matrix with a row for each output, and holds one
thing. So each expert has its own, and `q_proj.gate.weight` is the gates' rows of `q_proj.weight`.
A folder may store several of them as one tensor.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_rl.backends import towers
from megatron_rl.backends.megatron.shards import ParameterSpec
from megatron_rl.models import value_head
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import (
    MLP,
    Attention,
    Experts,
    GatedDelta,
    LatentAttention,
    Layer,
)

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"

# Transformer Engine fuses each norm into the linear layer after it.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
_EXPERT = re.compile(r"mlp\.experts\.local_experts\.(?P<place>\d+)\.(?P<name>.+)")
_GROUPED_EXPERT = re.compile(r"mlp\.experts\.(?P<name>linear_fc\d\.(weight|bias))(?P<place>\d+)")
_FROZEN = ("router.expert_bias", ".output_scale")

Specs = dict[str, ParameterSpec]


def parameter_specs(model: Architecture) -> dict[str, ParameterSpec]:
    """Returns the whole model's specs in order, by the names of `local_parameters`."""
    vocabulary = (model.vocab_size, model.hidden_size)
    embedding = ParameterSpec({"model.embed_tokens.weight": vocabulary}, 0, is_vocabulary=True)
    head = ParameterSpec({"lm_head.weight": vocabulary}, 0, is_vocabulary=True)
    specs = {EMBEDDING: embedding}
    for name, (rows, *rest) in model.trained_tower.items():
        shape = (rows, math.prod(rest)) if rest else (rows,)
        specs[f"{towers.MODULE}.{name}"] = ParameterSpec({name: shape})
    for number, layer in enumerate(model.layer_specs):
        own = layer_parameters(layer, model.hidden_size, f"model.layers.{number}.")
        specs |= {f"decoder.layers.{number}.{name}": spec for name, spec in own.items()}
    norm = ParameterSpec({"model.norm.weight": (model.hidden_size,)})
    specs["decoder.final_layernorm.weight"] = norm
    if not model.has_value_head:
        return specs | {OUTPUT: embedding if model.tied else head}
    return specs | {
        f"{value_head.MODULE}.{name}": ParameterSpec(
            {value_head.STORED + name: shape}, in_fp32=True
        )
        for name, shape in {"weight": (1, model.hidden_size), "bias": (1,)}.items()
    }


def plain_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    specs = parameter_specs(model).values()
    return {name: shape for spec in specs for name, shape in spec.parts.items()}


def local_parameters(model: Any) -> dict[str, Tensor]:
    """Returns this rank's parameters, and its frozen biases and scales, but no adapter's."""
    chunks = model if isinstance(model, Sequence | torch.nn.ModuleList) else [model]
    # Transformer Engine keeps an empty parameter where a layer has no bias.
    return {
        _canonical(name, chunk): value
        for chunk in chunks
        for name, value in [*chunk.named_parameters(), *_frozen_buffers(chunk)]
        if value.numel() and ".lora." not in name
    }


def _frozen_buffers(chunk: Any) -> list[tuple[str, Tensor]]:
    return [pair for pair in chunk.named_buffers() if pair[0].endswith(_FROZEN)]


def _canonical(name: str, chunk: Any) -> str:
    if not name.startswith("decoder.layers."):
        return name
    _, _, place, rest = name.split(".", 3)
    layer = chunk.get_submodule(f"decoder.layers.{place}")
    for fused, plain in _FUSED_NORMS.items():
        rest = rest.replace(fused, plain)
    if expert := _EXPERT.fullmatch(rest) or _GROUPED_EXPERT.fullmatch(rest):
        number = layer.mlp.local_expert_indices[int(expert["place"])]
        rest = f"mlp.experts.{number}.{expert['name']}"
    return f"decoder.layers.{layer.layer_number - 1}.{rest}"


def layer_parameters(layer: Layer, hidden: int, prefix: str) -> Specs:
    """Megatron's names are those within the layer, and Hugging Face's start with `prefix`."""
    specs = _norm("input_layernorm", f"{prefix}input_layernorm", hidden)
    match layer.mixer:
        case Attention():
            mixer = _attention(layer.mixer, hidden, f"{prefix}self_attn.")
        case LatentAttention():
            mixer = _latent_attention(layer.mixer, hidden, f"{prefix}self_attn.")
        case GatedDelta():
            mixer = _gated_delta(layer.mixer, hidden, f"{prefix}linear_attn.")
    specs |= _within("self_attention", mixer)
    is_branched = isinstance(layer.mlp, Experts) and layer.mlp.branch_norms
    if layer.post_norms:
        specs |= _norm("post_attention_layernorm", f"{prefix}post_attention_layernorm", hidden)
        before = "mlp.pre_shared_norm" if is_branched else "pre_mlp_layernorm"
        specs |= _norm(before, f"{prefix}pre_feedforward_layernorm", hidden)
        specs |= _norm("post_mlp_layernorm", f"{prefix}post_feedforward_layernorm", hidden)
    else:
        specs |= _norm("pre_mlp_layernorm", f"{prefix}post_attention_layernorm", hidden)
    if layer.scales_output:
        specs["output_scale"] = ParameterSpec({f"{prefix}layer_scalar": (1,)})
    if isinstance(layer.mlp, Experts):
        return specs | _within("mlp", _experts(layer.mlp, hidden, prefix + layer.mlp.prefix))
    return specs | _within("mlp", _mlp(layer.mlp, hidden, f"{prefix}mlp."))


def _attention(spec: Attention, hidden: int, prefix: str) -> Specs:
    query, key = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    queries = ["q_proj.query", "q_proj.gate"] if spec.gated else ["q_proj"]
    keys = ["k_proj"] if spec.values_from_keys else ["k_proj", "v_proj"]
    rows = dict.fromkeys(queries, query) | dict.fromkeys(keys, key)
    specs = _columns("linear_qkv", prefix, rows, hidden, spec.qkv_bias, spec.kv_heads)
    if spec.qk_norm:
        widths = (query, key) if spec.norm_spans_heads else (spec.head_dim, spec.head_dim)
        specs |= _norm("q_layernorm", f"{prefix}q_norm", widths[0])
        specs |= _norm("k_layernorm", f"{prefix}k_norm", widths[1])
    if spec.sinks:
        specs["core_attention.softmax_offset"] = ParameterSpec({f"{prefix}sinks": (spec.heads,)}, 0)
    return specs | _rows("linear_proj", f"{prefix}o_proj", hidden, query, spec.output_bias)


def _latent_attention(spec: LatentAttention, hidden: int, prefix: str) -> Specs:
    query = spec.heads * (spec.plain_dim + spec.rope_dim)
    if (rank := spec.query_rank) is None:
        specs = _columns("linear_q_proj", prefix, {"q_proj": query}, hidden)
    else:
        down = _columns("linear_q_down_proj", prefix, {"q_a_proj": rank}, hidden, spec.bias)
        specs = _whole(down) | _norm("q_layernorm", f"{prefix}q_a_layernorm", rank)
        specs |= _columns("linear_q_up_proj", prefix, {"q_b_proj": query}, rank)
    compressed = {"kv_a_proj_with_mqa": spec.latent_rank + spec.rope_dim}
    expanded = {"kv_b_proj": spec.heads * (spec.plain_dim + spec.value_dim)}
    return (
        specs
        | _whole(_columns("linear_kv_down_proj", prefix, compressed, hidden, spec.bias))
        | _norm("kv_layernorm", f"{prefix}kv_a_layernorm", spec.latent_rank)
        | _columns("linear_kv_up_proj", prefix, expanded, spec.latent_rank)
        | _rows("linear_proj", f"{prefix}o_proj", hidden, spec.heads * spec.value_dim, spec.bias)
    )


def _gated_delta(spec: GatedDelta, hidden: int, prefix: str) -> Specs:
    key, value = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
    mixed = {"query": key, "key": key, "value": value}
    rows = mixed | {"z": value, "b": spec.value_heads, "a": spec.value_heads}
    taps = {f"{prefix}conv1d.{part}.weight": (n, spec.conv_width) for part, n in mixed.items()}
    return {
        **_columns("in_proj", f"{prefix}in_proj.", rows, hidden, groups=spec.key_heads),
        "taps": ParameterSpec(taps, 0, spec.key_heads),
        "A_log": ParameterSpec({f"{prefix}A_log": (spec.value_heads,)}, 0, in_fp32=True),
        "dt_bias": ParameterSpec({f"{prefix}dt_bias": (spec.value_heads,)}, 0),
        "out_norm.weight": ParameterSpec({f"{prefix}norm.weight": (spec.value_dim,)}, in_fp32=True),
        **_rows("out_proj", f"{prefix}out_proj", hidden, value),
    }


def _mlp(
    spec: MLP,
    hidden: int,
    prefix: str,
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Specs:
    gate, up, down = projections
    first = _columns(
        "linear_fc1", prefix, dict.fromkeys([gate, up], spec.ffn_size), hidden, spec.bias
    )
    return first | _rows("linear_fc2", prefix + down, hidden, spec.ffn_size, spec.bias)


def _experts(spec: Experts, hidden: int, prefix: str) -> Specs:
    specs = _whole(_columns("router", prefix, {spec.router: spec.count}, hidden, spec.bias))
    if spec.sigmoid:
        owner = f"{prefix}{spec.router}." if spec.router_holds_bias else prefix
        bias = {f"{owner}e_score_correction_bias": (spec.count,)}
        specs["router.expert_bias"] = ParameterSpec(bias, in_fp32=True)
    expert = MLP(ffn_size=spec.ffn_size, bias=spec.bias)
    for number in range(spec.count):
        for name, own in _mlp(
            expert, hidden, f"{prefix}experts.{number}.", spec.projections
        ).items():
            specs[f"experts.{number}.{name}"] = ParameterSpec(own.parts, is_expert=True)
    if shared := spec.shared:
        mlp = _mlp(MLP(ffn_size=shared.ffn_size), hidden, f"{prefix}{shared.name}.")
        if shared.gate:
            mlp["gate_weight"] = ParameterSpec({f"{prefix}{shared.gate}.weight": (1, hidden)})
        specs |= _within("shared_experts", mlp)
    return specs | _branch_norms(spec, hidden, prefix) if spec.branch_norms else specs


def _branch_norms(spec: Experts, hidden: int, prefix: str) -> Specs:
    return {
        "router.expert_scales": ParameterSpec({f"{prefix}router.per_expert_scale": (spec.count,)}),
        "router_norm.weight": ParameterSpec({f"{prefix}router.scale": (hidden,)}),
        **_norm("pre_experts_norm", f"{prefix}pre_feedforward_layernorm_2", hidden),
        **_norm("post_experts_norm", f"{prefix}post_feedforward_layernorm_2", hidden),
        **_norm("post_shared_norm", f"{prefix}post_feedforward_layernorm_1", hidden),
    }


def _norm(name: str, part: str, size: int) -> Specs:
    return {f"{name}.weight": ParameterSpec({f"{part}.weight": (size,)})}


def _columns(
    name: str,
    prefix: str,
    outputs: Mapping[str, int],
    inputs: int,
    bias: bool = False,
    groups: int | None = None,
) -> Specs:
    """A column-parallel layer, which does the work of several of Hugging Face's."""
    specs = {}
    for kind, width in [("weight", (inputs,)), ("bias", ())][: 1 + bias]:
        shapes = {f"{prefix}{part}.{kind}": (rows, *width) for part, rows in outputs.items()}
        specs[f"{name}.{kind}"] = ParameterSpec(shapes, 0, groups)
    return specs


def _rows(name: str, part: str, outputs: int, inputs: int, bias: bool = False) -> Specs:
    """A row-parallel layer."""
    specs = {f"{name}.weight": ParameterSpec({f"{part}.weight": (outputs, inputs)}, 1)}
    if bias:
        specs[f"{name}.bias"] = ParameterSpec({f"{part}.bias": (outputs,)})
    return specs


def _whole(specs: Specs) -> Specs:
    """Gives every TP rank all of these."""
    return {name: replace(spec, axis=None) for name, spec in specs.items()}


def _within(module: str, specs: Specs) -> Specs:
    return {f"{module}.{name}": spec for name, spec in specs.items()}
