"""How a folder names its tensors, and which plain tensors it keeps together in one.

A plain tensor is a vector, or a matrix with a row for each output, and holds one thing.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import Attention, Experts, GatedDelta, Layer
from megatron_rl.models.stored.slices import Slice, spans

TEXT_MODEL = "model."
HEAD = "lm_head.weight"
# How the text model's names may start beside a vision tower, and what the head is then called.
_NESTED_HEADS = {
    "model.language_model.": HEAD,
    "model.text_model.": HEAD,
    "language_model.model.": f"language_model.{HEAD}",
}
FROZEN_BIAS = ".e_score_correction_bias"
KEPT_IN_FP32 = (FROZEN_BIAS, ".linear_attn.A_log", ".linear_attn.norm.weight")

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class StoredLayout:
    """The choices that a folder has made and its config does not show. The defaults are plain."""

    text_model: str = TEXT_MODEL  # How the names of its tensors start, but for the head's.
    fused_experts: bool = False
    experts_in_mlp: bool = False  # Their block is called `mlp`, though the family's name differs.
    # The stored types of the tensors that a model keeps in fp32, where they are not F32.
    narrow_types: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, stored: Mapping[str, Slice], architecture: Architecture) -> "StoredLayout":
        names = [name for name in stored if not name.startswith(architecture.untrained)]
        nested = (start for start in _NESTED_HEADS for name in names if name.startswith(start))
        text_model = next(nested, TEXT_MODEL)
        types = {name: stored[name].get_dtype() for name in names if name.endswith(KEPT_IN_FP32)}
        narrow = {name: dtype for name, dtype in types.items() if dtype != "F32"}
        if not (experts := architecture.experts) or experts.stored_transposed:
            return cls(text_model, narrow_types=narrow)
        fused = (".experts.gate_up_proj", ".experts.down_proj")
        return cls(
            text_model,
            fused_experts=any(name.endswith(fused) for name in names),
            experts_in_mlp=experts.block != "mlp" and any(".mlp.experts." in n for n in names),
            narrow_types=narrow,
        )

    def stored_name(self, name: str, architecture: Architecture) -> str:
        if name == HEAD:
            return _NESTED_HEADS.get(self.text_model, HEAD)
        if self.experts_in_mlp and architecture.experts:
            name = name.replace(f".{architecture.experts.block}.", ".mlp.")
        is_text = name.startswith(TEXT_MODEL) and name not in architecture.trained_tower
        return self.text_model + name.removeprefix(TEXT_MODEL) if is_text else name


# As a causal LM holds them.
IN_TRANSFORMERS = StoredLayout(fused_experts=True, experts_in_mlp=True)


@dataclass(frozen=True)
class Fusion:
    """Plain tensors stored as one. A block joins their rows by group; each expert is a block."""

    blocks: Sequence[Sequence[str]]  # The names of each block's parts.
    shapes: Sequence[tuple[int, ...]]  # Of one block's parts.
    groups: int = 1
    is_stacked: bool = False
    is_transposed: bool = False
    is_convolution: bool = False  # It has an axis of one input channel, after the rows.

    @property
    def shape(self) -> tuple[int, ...]:
        block = (sum(shape[0] for shape in self.shapes), *self.shapes[0][1:])
        return self._in_stored_order(len(self.blocks), block, 1)

    def parts(self) -> Iterator[tuple[str, int, int]]:
        """Yields each part's name, its block, and its place in that block."""
        for block, names in enumerate(self.blocks):
            yield from ((name, block, place) for place, name in enumerate(names))

    def read(self, stored: Slice, block: int, place: int, index: Any) -> Tensor:
        """Reads from the first of the rows that `index` selects in the part, to the last."""
        own_rows, *columns = spans(index, len(self.shapes[place]))
        rows = self.rows(place)[own_rows]
        span = slice(int(rows[0]), int(rows[-1]) + 1)
        piece = stored[self._in_stored_order(slice(block, block + 1), (span, *columns), slice(1))]
        return self._block(piece, 0)[rows - span.start]

    def write(self, stored: Tensor, block: int, place: int, part: Tensor) -> None:
        self._block(stored, block)[self.rows(place)] = part

    def rows(self, place: int) -> Tensor:
        """Returns the rows of a block that a part has."""
        heights = [shape[0] // self.groups for shape in self.shapes]
        rows = torch.arange(sum(heights) * self.groups).view(self.groups, -1)
        return rows.split(heights, dim=1)[place].flatten()

    def _in_stored_order(self, stack: Any, block: tuple[Any, ...], channel: Any) -> tuple[Any, ...]:
        block = block[::-1] if self.is_transposed else block
        block = (block[0], channel, block[1]) if self.is_convolution else block
        return (stack, *block) if self.is_stacked else block

    def _block(self, stored: Tensor, block: int) -> Tensor:
        view = stored[block] if self.is_stacked else stored
        view = view[:, 0] if self.is_convolution else view
        return view.t() if self.is_transposed else view


@dataclass(frozen=True)
class FusedPart:
    """One plain tensor within a stored one. Like a slice, it reads when it is indexed."""

    fusion: Fusion
    stored: Slice
    block: int
    place: int

    def __getitem__(self, index: Any) -> Tensor:
        return self.fusion.read(self.stored, self.block, self.place, index)


def layer_fusions(layer: Layer, prefix: str, shapes: Shapes, *, fused: bool) -> dict[str, Fusion]:
    """With `fused`, all experts' projections of one kind are one tensor."""
    fusions: dict[str, Fusion] = {}
    if isinstance(layer.mixer, Attention) and layer.mixer.gated:
        fusions |= _gated_queries(layer.mixer, f"{prefix}self_attn.q_proj.", shapes)
    if isinstance(layer.mixer, GatedDelta):
        fusions |= _gated_delta(layer.mixer, f"{prefix}linear_attn.", shapes)
    mlp = layer.mlp
    if isinstance(mlp, Experts) and (fused or mlp.always_fused or mlp.stored_transposed):
        fusions |= _experts(mlp, f"{prefix}{mlp.prefix}experts.", shapes)
    return fusions


def _gated_queries(spec: Attention, prefix: str, shapes: Shapes) -> dict[str, Fusion]:
    return {
        prefix + kind: _joined(prefix, ["query", "gate"], kind, shapes, spec.heads)
        for kind in _kinds(spec.qkv_bias)
    }


def _gated_delta(spec: GatedDelta, prefix: str, shapes: Shapes) -> dict[str, Fusion]:
    mixed = ["query", "key", "value"]
    inputs, groups = {"qkv": mixed, "z": ["z"], "b": ["b"], "a": ["a"]}, 1
    if spec.stored_by_head:
        inputs, groups = {"qkvz": [*mixed, "z"], "ba": ["b", "a"]}, spec.key_heads
    taps = _joined(f"{prefix}conv1d.", mixed, "weight", shapes)
    return {f"{prefix}conv1d.weight": replace(taps, is_convolution=True)} | {
        f"{prefix}in_proj_{name}.weight": _joined(
            f"{prefix}in_proj.", own, "weight", shapes, groups
        )
        for name, own in inputs.items()
    }


def _experts(spec: Experts, prefix: str, shapes: Shapes) -> dict[str, Fusion]:
    gate, up, down = spec.projections
    fusions = {}
    for name, parts in ("gate_up_proj", [gate, up]), ("down_proj", [down]):
        for kind in _kinds(spec.bias):
            blocks = [[f"{prefix}{n}.{part}.{kind}" for part in parts] for n in range(spec.count)]
            own = [shapes[part] for part in blocks[0]]
            fusions[prefix + name + ("_bias" if kind == "bias" else "")] = Fusion(
                blocks,
                own,
                groups=own[0][0] if spec.stored_transposed else 1,
                is_stacked=True,
                is_transposed=spec.stored_transposed,
            )
    return fusions


def _joined(prefix: str, parts: list[str], kind: str, shapes: Shapes, groups: int = 1) -> Fusion:
    names = [f"{prefix}{part}.{kind}" for part in parts]
    return Fusion([names], [shapes[name] for name in names], groups)


def _kinds(has_bias: bool) -> list[str]:
    return ["weight", "bias"] if has_bias else ["weight"]
