"""Puts images' features into a model's first stage, which has the whole tower on every rank."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_rl.backends.megatron.model.layers import FlatSeqParams
from megatron_rl.errors import InputError
from megatron_rl.image_tokens import BatchImages
from megatron_rl.models.vision.processor import Vision
from megatron_rl.models.vision.tower import Tower, build_tower
from megatron_rl.runtime.device import to_device


class TrainedTower(torch.nn.Module):
    """The tower as parameters of a Megatron model, each of which is a vector or a matrix."""

    def __init__(self, vision: Vision, config: Any, device: torch.device) -> None:
        super().__init__()
        self.model = build_tower(vision, config.params_dtype, device).model
        for module in list(self.modules()):
            if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
                _flatten_kernel(module)
        for parameter in self.parameters():
            # Each TP rank then has the gradient of its own tokens, and Megatron sums them.
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def train(self, mode: bool = True) -> "TrainedTower":
        """Dropout would set the trainer against the generator."""
        return super().train(False)


def _flatten_kernel(convolution: Any) -> None:
    shape = convolution.weight.shape
    convolution.weight = torch.nn.Parameter(convolution.weight.detach().flatten(1))
    convolution.forward = lambda pixels: convolution._conv_forward(
        pixels, convolution.weight.view(shape), convolution.bias
    )


def with_features(
    hidden: Tensor, images: BatchImages, tower: Tower | None, tp_rank: int, params: FlatSeqParams
) -> Tensor:
    """Replaces the placeholders' embeddings, and leaves what the first layers add in `params`."""
    if len(hidden) < len(images.shifts):  # Sequence parallelism has left this rank its share.
        images = images.within([range(len(hidden) * tp_rank, len(hidden) * (tp_rank + 1))])
    if not images.runs:
        return hidden
    if tower is None:
        raise InputError("a sample has images, and this model takes only text")
    rows = to_device(np.concatenate([run.rows for run in images.runs]), hidden.device)
    features = tower.features(images.runs, hidden.device)[:, :, None]
    params.image_rows, params.deep_features = rows, features[1:]
    return hidden.index_copy(0, rows, features[0])


def add_deep_features(layer: torch.nn.Module, number: int) -> None:
    layer.register_forward_hook(partial(_with_deep_features, number), with_kwargs=True)


def _with_deep_features(
    number: int, layer: Any, arguments: Any, options: dict[str, Any], result: tuple[Tensor, Any]
) -> tuple[Tensor, Any]:
    params, (hidden, context) = options["packed_seq_params"], result
    if params.image_rows is None:
        return result
    return hidden.index_add(0, params.image_rows, params.deep_features[number]), context


def rope_axes(sections: tuple[int, ...], frequencies: int) -> Tensor:
    """Returns the axis that each frequency goes by. Time, height and width take turns."""
    numbers = torch.arange(frequencies, device="cpu")
    ends = 3 * torch.tensor(sections or [0] * 3, device="cpu")
    return torch.where(numbers < ends[numbers % 3], numbers % 3, 0)
