"""SmolVLM and Idefics3: a Llama beside a SigLIP tower, which sees an image in tiles."""

import math
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_rl.models.families import llama
from megatron_rl.models.family import Family, UnsupportedError
from megatron_rl.models.layer_specs import Layer
from megatron_rl.models.vision.processor import WHOLE_FILE, Vision
from megatron_rl.rows.images import Image, ImageLayout

_BORDER = "<fake_token_around_image>"


class SmolVision(Vision):
    parts = ("model.vision_model", "model.connector")
    own_settings = ("image_seq_len",)

    def processor_class(self) -> Any:
        return _module("image_processing_pil").Idefics3ImageProcessorPil

    def build_parts(self, dtype: torch.dtype) -> list[torch.nn.Module]:
        module, config = _module("modeling"), self.config
        tower = module.Idefics3VisionTransformer._from_config(config.vision_config, dtype=dtype)
        return [tower, module.Idefics3Connector(config).to(dtype)]

    def encode(self, tower: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        tiles = tower.model.vision_model(pixel_values=inputs["pixel_values"][0])
        return tower.model.connector(tiles.last_hidden_state).flatten(0, 1)[None]

    def layout(self, width: int, height: int) -> ImageLayout:
        tiles = math.prod(self._tiles(width, height)) + 1
        return ImageLayout(self.config.image_token_id, tiles * self._tokens_a_tile)

    def text(self, image: Image, placeholder: str) -> str:
        assert image.size
        (rows, columns), tile = self._tiles(*image.size), placeholder * self._tokens_a_tile
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{n + 1}>{tile}" for n in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + "\n" * bool(rows) + f"{_BORDER}<global-img>{tile}{_BORDER}"

    @property
    def patches_a_token(self) -> int:
        return self.config.scale_factor**2

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """Returns their rows and columns. transformers' own count misses a step of its resizing."""
        own, side = self.processor, self.processor.max_image_size["longest_edge"]
        if own.do_resize:
            blank, resized = np.broadcast_to(0, (3, height, width)), _module("image_processing_pil")
            height, width = resized.get_resize_output_image_size(blank, own.size.longest_edge)
        if not own.do_image_splitting or max(width, height) <= side:
            return 0, 0
        longer, ratio = math.ceil(max(width, height) / side), width / height
        if width >= height:
            return math.ceil(int(longer * side / ratio) / side), longer
        return longer, math.ceil(int(longer * side * ratio) / side)

    @property
    def _tokens_a_tile(self) -> int:
        side = self.processor.max_image_size["longest_edge"] // self.config.vision_config.patch_size
        tokens = side**2 // self.patches_a_token
        if (stated := self.settings(WHOLE_FILE).get("image_seq_len", tokens)) != tokens:
            raise ValueError(
                f"its image_seq_len is {stated}, and its max_image_size gives {tokens}"
            )
        return tokens


def _module(kind: str) -> Any:
    return import_module(f"transformers.models.idefics3.{kind}_idefics3")


def layer(config: Any, number: int) -> Layer:
    if config.model_type != "llama":
        raise UnsupportedError(f"its text model is a {config.model_type!r}, not a 'llama'")
    return llama.layer(config, number)


FAMILY = Family(
    model_types=("idefics3",),
    architectures=("Idefics3ForConditionalGeneration",),
    layer=layer,
    vision=SmolVision,
)
