"""Tensors in safetensors files, of which only the part that is asked for is read."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_rl.errors import InputError

FLOAT_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}


class Slice(Protocol):
    def get_shape(self) -> list[int]: ...

    def get_dtype(self) -> str: ...

    def __getitem__(self, index: Any) -> Tensor: ...


def open_slices(paths: Iterable[Path]) -> dict[str, Slice]:
    """A slice keeps its file mapped, so it stays readable if the file is moved or deleted."""
    slices = {}
    for path in paths:
        try:
            with safe_open(path, framework="pt") as file:
                names = file.keys()
                slices.update({name: file.get_slice(name) for name in names})
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
    return slices


def spans(index: Any, axes: int) -> tuple[slice, ...]:
    """Returns a slice for every axis, given `...` or slices of the first few."""
    given = () if index is ... else index if isinstance(index, tuple) else (index,)
    return (*given, *[slice(None)] * (axes - len(given)))
