"""A model's parameters, under names that no layout or choice of layers changes."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_rl.backends.megatron.layer_parameters import layer_parameters
from megatron_rl.backends.megatron.shards import ParameterSpec
from megatron_rl.models.architecture import Architecture

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"

# Transformer Engine fuses each norm into the linear layer after it.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
_EXPERT = re.compile(r"mlp\.experts\.local_experts\.(?P<place>\d+)\.(?P<name>.+)")
_GROUPED_EXPERT = re.compile(r"mlp\.experts\.(?P<name>linear_fc\d\.(weight|bias))(?P<place>\d+)")


def parameter_specs(model: Architecture) -> dict[str, ParameterSpec]:
    """Returns the whole model's specs in order, by the names of `local_parameters`."""
    vocabulary = (model.vocab_size, model.hidden_size)
    embedding = ParameterSpec({"model.embed_tokens.weight": vocabulary}, 0, is_vocabulary=True)
    head = ParameterSpec({"lm_head.weight": vocabulary}, 0, is_vocabulary=True)
    specs = {EMBEDDING: embedding}
    for number, layer in enumerate(model.layer_specs):
        own = layer_parameters(layer, model.hidden_size, f"model.layers.{number}.")
        specs |= {f"decoder.layers.{number}.{name}": spec for name, spec in own.items()}
    norm = ParameterSpec({"model.norm.weight": (model.hidden_size,)})
    return specs | {
        "decoder.final_layernorm.weight": norm,
        OUTPUT: embedding if model.tied else head,
    }


def local_parameters(model: Any) -> dict[str, Tensor]:
    """Returns this rank's parameters, and its routers' frozen biases, but no adapter's."""
    chunks = model if isinstance(model, Sequence | torch.nn.ModuleList) else [model]
    # Transformer Engine keeps an empty parameter where a layer has no bias.
    return {
        _canonical(name, chunk): value
        for chunk in chunks
        for name, value in [*chunk.named_parameters(), *_frozen_biases(chunk)]
        if value.numel() and ".lora." not in name
    }


def _frozen_biases(chunk: Any) -> list[tuple[str, Tensor]]:
    return [pair for pair in chunk.named_buffers() if pair[0].endswith("router.expert_bias")]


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
