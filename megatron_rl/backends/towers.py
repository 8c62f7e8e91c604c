"""Finds the weights of a model's vision tower, and shares one that is frozen."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import TensorStorageMetadata

from megatron_rl.checkpoint.dcp_io import read_metadata, read_tensors
from megatron_rl.errors import InputError
from megatron_rl.models.source import ModelSource
from megatron_rl.models.stored.slices import FLOAT_TYPES, Slice, open_slices
from megatron_rl.models.stored.untrained import Untrained
from megatron_rl.models.vision.tower import Tower, build_tower, fill_tower, tower_shapes
from megatron_rl.runtime.device import current_device

MODULE = "vision"  # What a Megatron model calls one that it trains.


@dataclass(frozen=True)
class _InCheckpoint:
    """A tensor of a torch_dist checkpoint, which is read whole when it is indexed."""

    folder: Path
    key: str
    entry: TensorStorageMetadata
    shape: tuple[int, ...]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return next(name for name, own in FLOAT_TYPES.items() if own == self.entry.properties.dtype)

    def __getitem__(self, index: Any) -> Tensor:
        tensor = torch.empty(self.entry.size, dtype=self.entry.properties.dtype, device="cpu")
        read_tensors({self.key: tensor}, self.folder)
        return tensor.view(self.shape)[index]


def trained_tower_in(checkpoint: Path | None, source: ModelSource) -> dict[str, Slice]:
    """Returns the tower's tensors by their published names, if the checkpoint's run trained it."""
    if not (checkpoint and source.vision):
        return {}
    entries = read_metadata(checkpoint).state_dict_metadata
    keys = {key.removeprefix(f"{MODULE}."): key for key in entries}
    return {
        name: _InCheckpoint(checkpoint, keys[name], entry, shape)
        for name, shape in tower_shapes(source.vision).items()
        if name in keys and isinstance(entry := entries[keys[name]], TensorStorageMetadata)
    }


def stored_tower(source: ModelSource, checkpoint: Path | None) -> Mapping[str, Slice]:
    """A checkpoint's own tower counts first, whether its run trained that or passed it on."""
    assert source.vision
    stored = trained_tower_in(checkpoint, source)
    stored = stored or open_slices(checkpoint.glob("untrained*.safetensors") if checkpoint else ())
    stored = stored or source.stored_tensors()
    for name, shape in tower_shapes(source.vision).items():
        if name not in stored or tuple(stored[name].get_shape()) != shape:
            raise InputError(f"{source.name} has no tensor {name} of the shape {shape}")
    return stored


def frozen_tower(source: ModelSource, checkpoint: Path | None, dtype: torch.dtype) -> Tower:
    """The policy, its generator, its reference and its critic get the same one."""
    vision = source.vision
    assert vision

    def load() -> torch.nn.Module:
        with torch.inference_mode(False):
            module = build_tower(vision, dtype, current_device()).requires_grad_(False)
            fill_tower(module.named_parameters(), stored_tower(source, checkpoint))
        return module

    return vision.frozen_towers.setdefault((checkpoint, dtype), Tower(vision, load))


def load_frozen_towers(source: ModelSource) -> None:
    """Loads those that this rank's models have asked for, before the KV cache takes the room."""
    for tower in source.vision.frozen_towers.values() if source.vision else ():
        tower.module.eval()


def with_tower_of(checkpoint: Path | None, source: ModelSource, untrained: Untrained) -> Untrained:
    """Returns what an export passes on. A checkpoint's run may have trained what this does not."""
    if not source.vision:
        return untrained
    if source.vision.is_trained:
        return Untrained(
            {n: own for n, own in untrained.slices.items() if not n.startswith(source.vision.parts)}
        )
    return Untrained({**untrained.slices, **trained_tower_in(checkpoint, source)})
