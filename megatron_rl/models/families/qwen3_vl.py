"""Qwen3-VL: Qwen3's layers under M-RoPE, of which the first few get further features of images."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from megatron_rl.models.families.qwen3 import normalised_attention
from megatron_rl.models.family import Family
from megatron_rl.models.layer_specs import MLP, Layer
from megatron_rl.models.vision.processor import Vision
from megatron_rl.rows.images import ImageLayout

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias"),
)
_TOWERS = {"qwen3_vl": "Qwen3VL", "qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe"}
_PIXEL_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class QwenVision(Vision):
    """An image keeps its shape, and has a token for each square of merged patches."""

    parts = ("model.visual",)
    default_sections = (11, 11, 10)

    def processor_class(self) -> Any:
        return _processing().Qwen2VLImageProcessorPil

    def build_parts(self, dtype: torch.dtype) -> list[torch.nn.Module]:
        kind = self.config.model_type
        module = import_module(f"transformers.models.{kind}.modeling_{kind}")
        tower = getattr(module, f"{_TOWERS[kind]}VisionModel")
        return [tower._from_config(self.config.vision_config, dtype=dtype)]

    def encode(self, tower: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        out = tower.model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        return torch.stack([out.pooler_output, *out.get("deepstack_features", ())])

    def layout(self, width: int, height: int) -> ImageLayout:
        own, side = self.processor, self.processor.patch_size * self.processor.merge_size
        if own.do_resize:
            limits = own.size.shortest_edge, own.size.longest_edge
            height, width = _processing().smart_resize(height, width, side, *limits)
        if height % side or width % side:
            raise ValueError(f"without do_resize, its sides must be multiples of {side}")
        return ImageLayout(self.config.image_token_id, height * width // side**2, width // side)

    def with_changes(self, settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        """The limits on pixels have two spellings, of which transformers would prefer the older."""
        size = dict(self.processor_class().size)
        for own in (settings, changes):
            size |= own.get("size") or {}
            size |= {new: own[old] for old, new in _PIXEL_LIMITS.items() if own.get(old)}
        if "shortest_edge" not in changes.get("size", {}) and "min_pixels" not in changes:
            size["shortest_edge"] = min(size["shortest_edge"], size["longest_edge"])
        rest = {k: v for k, v in (settings | changes).items() if k not in _PIXEL_LIMITS}
        return rest | {"size": size}

    @property
    def patches_a_token(self) -> int:
        return self.config.vision_config.spatial_merge_size**2

    @property
    def rope_sections(self) -> tuple[int, ...]:
        parameters = self.config.text_config.rope_parameters
        return tuple(parameters.get("mrope_section", self.default_sections))


class Qwen3VLVision(QwenVision):
    default_sections = (24, 20, 20)

    @property
    def deep_layers(self) -> int:
        return len(self.config.vision_config.deepstack_visual_indexes)

    def causal_config(self) -> Any:
        text = self.config.text_config
        return AutoConfig.for_model("qwen3", **{key: getattr(text, key) for key in _SIZES})


def _processing() -> Any:
    return import_module("transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")


def layer(config: Any, number: int) -> Layer:
    return Layer(normalised_attention(config), MLP(ffn_size=config.intermediate_size))


FAMILY = Family(
    model_types=("qwen3_vl",),
    architectures=("Qwen3VLForConditionalGeneration",),
    layer=layer,
    vision=Qwen3VLVision,
)
