"""How each Megatron parameter is made of Hugging Face tensors."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_rl.models.architecture import Architecture, Experts

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"

# Transformer Engine fuses each norm into the linear layer after it.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
_EXPERT = re.compile(r"mlp\.experts\.local_experts\.(?P<place>\d+)\.(?P<name>.+)")
_GROUPED_EXPERT = re.compile(r"mlp\.experts\.(?P<name>linear_fc\d\.weight)(?P<place>\d+)")


class Box(NamedTuple):
    """A rectangle of a Hugging Face tensor. A vector counts as one column."""

    part: str
    top: int
    left: int
    rows: int
    columns: int


@dataclass(frozen=True)
class ParameterSpec:
    """A rank's shard is its slice of each part along `axis`, joined along the rows.

    With `groups`, the parts' rows interleave by query group, as Megatron lays out QKV.
    """

    parts: Mapping[str, tuple[int, ...]]  # Hugging Face names and whole shapes.
    axis: int | None = None  # None: every TP rank has all of it.
    groups: int | None = None
    is_vocabulary: bool = False  # Rows are padded before they are sharded.
    is_expert: bool = False

    def read_shard(self, tensors: dict[str, Any], rank: int, size: int, rows: int) -> Tensor:
        """`tensors` may be lazy slices, of which only this rank's part is read."""
        if self.axis is None:
            return torch.cat([tensors[name][:] for name in self.parts])
        if self.is_vocabulary:
            ((name, shape),) = self.parts.items()
            start, stop = (min(rows * place, shape[0]) for place in (rank, rank + 1))
            real = tensors[name][start:stop] if start < stop else tensors[name][:1][:0]
            return torch.cat([real, real.new_zeros(rows - len(real), shape[1])])
        pieces = []
        for name, shape in self.parts.items():
            width = shape[self.axis] // size
            span = slice(width * rank, width * (rank + 1))
            pieces.append(tensors[name][:, span] if self.axis else tensors[name][span])
        groups = self.groups // size if self.groups else 1
        return torch.cat([piece.unflatten(0, (groups, -1)) for piece in pieces], 1).flatten(0, 1)

    def shard_shape(self, size: int, padded_vocab_size: int) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        rows = padded_vocab_size if self.is_vocabulary else sum(shape[0] for shape in shapes)
        whole = (rows, *shapes[0][1:])
        return tuple(n // size if axis == self.axis else n for axis, n in enumerate(whole))

    def real_rows(self, rank: int, size: int, rows: int) -> int:
        """How many of the shard's rows are not padding."""
        (height, *_), *_ = self.parts.values()
        return min(max(height - rank * rows, 0), rows) if self.is_vocabulary else rows

    def boxes(self, rank: int, size: int, rows: int) -> Iterator[Box]:
        """Yields what the shard's rows hold, from the first on. Any further rows are padding."""
        rank, size = (0, 1) if self.axis is None else (rank, size)
        groups = self.groups or size
        for group in range(groups // size * rank, groups // size * (rank + 1)):
            for name, shape in self.parts.items():
                height, width = (*shape, 1)[:2]
                if self.axis == 1:
                    yield Box(name, 0, width // size * rank, height, width // size)
                    continue
                step = rows if self.is_vocabulary else height // groups
                if step * group < height:
                    yield Box(name, step * group, 0, min(step, height - step * group), width)

    def split_shards(self, shards: Sequence[Tensor]) -> dict[str, Tensor]:
        """Turns every TP rank's shard back into the whole tensors, without padding."""
        if len(self.parts) == 1:
            ((name, shape),) = self.parts.items()
            whole = shards[0] if self.axis is None else torch.cat(list(shards), self.axis)
            return {name: whole[: shape[0]]}
        groups = self.groups or len(shards)
        rows = [shape[0] // groups for shape in self.parts.values()]
        pieces = torch.cat(list(shards)).unflatten(0, (groups, -1)).split(rows, dim=1)
        return {name: piece.flatten(0, 1) for name, piece in zip(self.parts, pieces, strict=True)}


def parameter_specs(model: Architecture) -> dict[str, ParameterSpec]:
    """Returns the whole model's specs in order, by the names of `local_parameters`."""
    vocabulary = (model.vocab_size, model.hidden_size)
    embedding = ParameterSpec({"model.embed_tokens.weight": vocabulary}, 0, is_vocabulary=True)
    head = ParameterSpec({"lm_head.weight": vocabulary}, 0, is_vocabulary=True)
    specs = {EMBEDDING: embedding}
    for layer in range(model.layers):
        for name, spec in _layer_specs(model, f"model.layers.{layer}.").items():
            specs[f"decoder.layers.{layer}.{name}"] = spec
    norm = ParameterSpec({"model.norm.weight": (model.hidden_size,)})
    return specs | {
        "decoder.final_layernorm.weight": norm,
        OUTPUT: embedding if model.tied else head,
    }


def local_parameters(model: Any) -> dict[str, torch.nn.Parameter]:
    """Returns this rank's parameters, under names that no layout or impl changes."""
    chunks = model if isinstance(model, Sequence | torch.nn.ModuleList) else [model]
    # Transformer Engine keeps an empty parameter where a layer has no bias.
    return {
        _canonical(name, chunk): value
        for chunk in chunks
        for name, value in chunk.named_parameters()
        if value.numel()
    }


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


def _layer_specs(model: Architecture, prefix: str) -> dict[str, ParameterSpec]:
    hidden, ffn = model.hidden_size, model.ffn_size
    query, key = model.heads * model.head_dim, model.kv_heads * model.head_dim
    specs = {}

    def norm(name: str, part: str, size: int) -> None:
        specs[f"{name}.weight"] = ParameterSpec({f"{prefix}{part}.weight": (size,)})

    def column(name: str, parts: dict[str, int], bias: bool, groups: int | None = None) -> None:
        for kind, inputs in [("weight", (hidden,)), ("bias", ())][: 1 + bias]:
            shapes = {f"{prefix}{part}.{kind}": (rows, *inputs) for part, rows in parts.items()}
            specs[f"{name}.{kind}"] = ParameterSpec(shapes, 0, groups)

    def row(name: str, part: str, inputs: int) -> None:
        specs[f"{name}.weight"] = ParameterSpec({f"{prefix}{part}.weight": (hidden, inputs)}, 1)
        if model.other_biases:
            specs[f"{name}.bias"] = ParameterSpec({f"{prefix}{part}.bias": (hidden,)})

    norm("input_layernorm", "input_layernorm", hidden)
    qkv = {"self_attn.q_proj": query, "self_attn.k_proj": key, "self_attn.v_proj": key}
    column("self_attention.linear_qkv", qkv, model.qkv_bias, model.kv_heads)
    if model.qk_norm:
        norm("self_attention.q_layernorm", "self_attn.q_norm", model.head_dim)
        norm("self_attention.k_layernorm", "self_attn.k_norm", model.head_dim)
    row("self_attention.linear_proj", "self_attn.o_proj", query)
    norm("pre_mlp_layernorm", "post_attention_layernorm", hidden)
    if model.experts:
        return specs | _expert_specs(model.experts, hidden, f"{prefix}{model.experts.block}.")
    column("mlp.linear_fc1", {"mlp.gate_proj": ffn, "mlp.up_proj": ffn}, model.other_biases)
    row("mlp.linear_fc2", "mlp.down_proj", ffn)
    return specs


def _expert_specs(experts: Experts, hidden: int, prefix: str) -> dict[str, ParameterSpec]:
    specs = {"mlp.router.weight": ParameterSpec({f"{prefix}gate.weight": (experts.count, hidden)})}
    for number in range(experts.count):
        gate, up, down = (f"{prefix}experts.{number}.{name}.weight" for name in experts.projections)
        for name, parts in [
            ("linear_fc1", dict.fromkeys([gate, up], (experts.ffn_size, hidden))),
            ("linear_fc2", {down: (hidden, experts.ffn_size)}),
        ]:
            specs[f"mlp.experts.{number}.{name}.weight"] = ParameterSpec(parts, is_expert=True)
    return specs
