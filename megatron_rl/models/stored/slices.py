"""Reads the tensors of safetensors files, only as far as they are asked for.

Quantized weights are read as the numbers that they stand for.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_rl.errors import InputError
from megatron_rl.util.text import excerpt

FLOAT_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}

CONFIG_KEY = "quantization_config"
_MXFP4_BLOCK = 32  # This many values share a scale, and take half a byte each.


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


@dataclass(frozen=True)
class Quantization:
    model: str
    method: str
    block: tuple[int, ...] = ()  # The rows and columns that share a scale in FP8.

    @classmethod
    def of(cls, config: Mapping[str, Any], model: str) -> "Quantization | None":
        """`config` is the content of config.json."""
        if not (settings := config.get(CONFIG_KEY) or _text_config(config).get(CONFIG_KEY)):
            return None
        method = settings.get("quant_method") if isinstance(settings, dict) else settings
        if method == "mxfp4" and isinstance(settings, dict):
            return cls(model, method)
        problem = f"the method {excerpt(repr(method), 40)}"
        if method == "fp8" and isinstance(settings, dict):
            block, scheme = settings.get("weight_block_size"), settings.get("activation_scheme")
            sizes = tuple(block) if isinstance(block, list) else ()
            if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
                problem = f"fp8 with the weight_block_size {excerpt(repr(block), 40)}"
            elif scheme not in (None, "dynamic"):
                problem = f"fp8 with the activation_scheme {excerpt(repr(scheme), 40)}"
            else:
                return cls(model, method, sizes)
        raise InputError(
            f"{model}: its {CONFIG_KEY} has {problem}; only fp8 in blocks and mxfp4 are read, so "
            "use the model's unquantized weights"
        )

    @property
    def note(self) -> str:
        return f"the {self.method} weights are dequantized as they load, and exported unquantized"

    def undone(self, stored: Mapping[str, Slice]) -> dict[str, Slice]:
        """Puts one slice of floats in place of each quantized tensor and its scales."""
        slices = dict(stored)
        for name, values in stored.items():
            if self.method == "fp8" and values.get_dtype().startswith("F8_E4M3"):
                *stack, rows, columns = self._matrices(name, values)
                grid = [*stack, -(-rows // self.block[0]), -(-columns // self.block[1])]
                scales = self._take(slices, f"{name}_scale_inv", grid, *FLOAT_TYPES, "F8_E8M0")
                slices[name] = _Fp8(values, scales, self.block)
            elif self.method == "mxfp4" and name.endswith("_blocks"):
                stem, grid = name.removesuffix("_blocks"), (values.get_shape() + [1] * 3)[:3]
                blocks = self._take(slices, name, [*grid, _MXFP4_BLOCK // 2], "U8")
                slices[stem] = _Mxfp4(blocks, self._take(slices, f"{stem}_scales", grid, "U8"))
        return slices

    def _matrices(self, name: str, values: Slice) -> list[int]:
        if len(shape := values.get_shape()) < 2:
            raise InputError(f"{self.model}: {name} is stored in fp8, but is not a matrix")
        return shape

    def _take(self, slices: dict[str, Slice], name: str, shape: list[int], *dtypes: str) -> Slice:
        if (found := slices.pop(name, None)) is None:
            raise InputError(f"{self.model} lacks the tensor {name}")
        if found.get_shape() != shape or found.get_dtype() not in dtypes:
            raise InputError(
                f"{self.model}: {name} is {found.get_dtype()} of the shape "
                f"{tuple(found.get_shape())}, but {self.method} needs {' or '.join(dtypes)} of "
                f"the shape {tuple(shape)}"
            )
        return found


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key != CONFIG_KEY or not value}
    if text := _text_config(config):
        kept["text_config"] = without_quantization(text)
    return kept


def read_whole(stored: Slice, dtype: torch.dtype) -> Tensor:
    """Only a tensor that was quantized takes `dtype`."""
    tensor = stored[...]
    return tensor.to(dtype) if isinstance(stored, _Fp8 | _Mxfp4) else tensor.clone()


def _text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return text if isinstance(text := config.get("text_config"), dict) else {}


@dataclass(frozen=True)
class _Fp8:
    """transformers' own function needs whole tensors, and misreads blocks that are not full."""

    values: Slice
    scales: Slice
    block: tuple[int, ...]

    def get_shape(self) -> list[int]:
        return self.values.get_shape()

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Tensor:
        shape = self.get_shape()
        own = spans(index, len(shape))
        rows, columns = (torch.arange(shape[n])[own[n]] // self.block[n] for n in (-2, -1))
        scales = self.scales[(*own[:-2], slice(None), slice(None))].float()
        return self.values[own].float().mul_(scales[..., rows, :][..., columns])


@dataclass(frozen=True)
class _Mxfp4:
    """It has [experts, inputs, outputs]. Its blocks have [experts, outputs, blocks, bytes]."""

    blocks: Slice
    scales: Slice

    def get_shape(self) -> list[int]:
        experts, outputs, blocks = self.scales.get_shape()
        return [experts, blocks * _MXFP4_BLOCK, outputs]

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors  # Slow to import.

        experts, inputs, outputs = spans(index, 3)
        blocks, scales = self.blocks[experts, outputs], self.scales[experts, outputs]
        return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[:, inputs]
