"""What a vision tower takes on a rank of the first stage, beside any parameters that train."""

import math
from collections.abc import Collection
from typing import NamedTuple

from megatron_rl.estimate.lengths import Lengths
from megatron_rl.models.vision.processor import Vision
from megatron_rl.models.vision.tower import KEPT_BYTES, tower_shapes


class TowerMemory(NamedTuple):
    device: float = 0  # Frozen weights, and one image on its way through the tower.
    host: float = 0  # The features that are kept.

    @classmethod
    def of(cls, visions: Collection[Vision], lengths: Lengths, width: int) -> "TowerMemory":
        """`visions` are those of the run's models, each once. A number takes `width` bytes."""
        if not (lengths.image_tokens and visions):
            return cls()
        weights = sum(tower_parameters(own) for own in visions if not own.is_trained)
        working = max(_working_numbers(own, lengths.image_tokens) for own in visions)
        kept = (lengths.all_image_tokens * _features_a_token(own) * width for own in visions)
        return cls((weights + working) * width, sum(min(own, KEPT_BYTES) for own in kept))


def _features_a_token(vision: Vision) -> int:
    return (1 + vision.deep_layers) * vision.config.get_text_config().hidden_size


def tower_parameters(vision: Vision) -> int:
    return sum(map(math.prod, tower_shapes(vision).values()))


def _working_numbers(vision: Vision, image_tokens: int) -> int:
    """A trained tower keeps every layer's activations, but only of one image at a time."""
    config, layers = vision.config.vision_config, vision.layers if vision.is_trained else 1
    in_a_layer = 10 * config.hidden_size + 2 * config.intermediate_size
    return image_tokens * vision.patches_a_token * in_a_layer * layers
