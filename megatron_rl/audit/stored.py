"""Reads a torch_dist checkpoint, and runs none of the code that its pickles name.

Tensors are read a slab at a time, whatever chunks they were cut into.
"""

import io
import math
import os
import pickle
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import TensorStorageMetadata

from megatron_rl.checkpoint.dcp_io import AllowListUnpickler, read_metadata
from megatron_rl.errors import InputError, NeverReadError
from megatron_rl.util.text import excerpt

_REBUILT = {
    "_codecs": "encode",
    "builtins": "bytearray set frozenset",
    "__builtin__": "bytearray set frozenset",
    "collections": "OrderedDict",
    "torch": "Size device",
    "torch._utils": "_rebuild_tensor_v2",
}
# What Megatron-LM's arguments and RNG states are made of. None of it is imported.
_RECORDED = {"argparse", "megatron", "numpy", "pathlib", "signal", "transformer_engine", "types"}

SLAB_ELEMENTS = 2**19
_OPEN_CHUNKS = 32  # Each one that is kept also pins some of the heap between slabs.
Slab = tuple[tuple[int, ...], tuple[int, ...]]  # Where it starts, and where it stops.


class _Placeholder:
    """Stands for an object, and keeps what it would have been built from."""

    def __new__(cls, *arguments: Any) -> "_Placeholder":
        record = super().__new__(cls)
        record.content = {"arguments": arguments} if arguments else {}
        return record

    content: dict[str, Any]

    def __setstate__(self, state: Any) -> None:
        self.content |= state if isinstance(state, dict) else {"state": state}


class _Unpickler(AllowListUnpickler):
    allowed = _REBUILT

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in _RECORDED or (module, name) == ("_io", "BytesIO"):
            return type(name, (_Placeholder,), {})
        return super().find_class(module, name)


def load_plain(file: IO[bytes]) -> Any:
    """From the archive that `torch.save` writes."""
    if any(name.endswith("constants.pkl") for name in zipfile.ZipFile(file).namelist()):
        raise NeverReadError("loading it would run code (TorchScript)")
    file.seek(0)
    reader = SimpleNamespace(__name__=pickle.__name__, Unpickler=_Unpickler)
    return torch.load(file, map_location="cpu", pickle_module=reader, weights_only=False)


def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each number, text or tensor in a nested value, under its path."""
    if isinstance(value, _Placeholder):
        yield f"{key}.__class__", type(value).__name__
        value = value.content
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from leaves(f"{key}.{name}" if key else str(name), item)
    elif isinstance(value, list | tuple) and value:
        for place, item in enumerate(value):
            yield from leaves(f"{key}[{place}]", item)
    else:
        yield key, value.__name__ if isinstance(value, type) else value


class UnreadableError(InputError):
    """A part of a checkpoint is missing or damaged."""


def slabs(shape: tuple[int, ...]) -> Iterator[Slab]:
    """Boxes that tile the shape, each contiguous in it."""
    steps, room = [], SLAB_ELEMENTS
    for size in reversed(shape):
        steps.append(max(1, min(size, room)))
        room = room // max(size, 1)
    steps.reverse()
    for start in product(*(range(0, size, step) for size, step in zip(shape, steps, strict=True))):
        yield start, tuple(map(min, shape, map(sum, zip(start, steps, strict=True))))


class _Window(io.RawIOBase):
    """One item's bytes, as a file of its own."""

    def __init__(self, descriptor: int, start: int, length: int) -> None:
        self._descriptor, self._start, self._length, self._place = descriptor, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._length)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer).cast("B")[: max(self._length - self._place, 0)]
        count = os.preadv(self._descriptor, [wanted], self._start + self._place)
        self._place += count
        return count


@dataclass(frozen=True)
class _StoredChunk:
    form: Tensor  # Its shape, strides and type, with no data.
    data_start: int
    data_length: int


class StoredTensors:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        metadata = read_metadata(folder)
        try:
            entries = metadata.state_dict_metadata
            tensors = {k: e for k, e in entries.items() if isinstance(e, TensorStorageMetadata)}
            self.tensors = {k: (tuple(e.size), e.properties.dtype) for k, e in tensors.items()}
            self._bounds = {key: _bounds(entry) for key, entry in tensors.items()}
            self._places = {
                (index.fqn, tuple(index.offset or ())): place
                for index, place in metadata.storage_data.items()
            }
        except (AttributeError, TypeError, ValueError) as error:
            raise UnreadableError(f"{folder}/.metadata is damaged: {excerpt(error)}") from None
        self.objects = [key for key in entries if key not in self.tensors]
        self.files = {".metadata", *(place.relative_path for place in self._places.values())}
        self._chunks: dict[tuple[str, tuple[int, ...]], _StoredChunk] = {}

    def form(self, key: str) -> tuple[tuple[int, ...], torch.dtype]:
        if key not in self.tensors:
            raise UnreadableError(f"{self.folder} lacks the tensor {key}")
        return self.tensors[key]

    def read_object(self, key: str) -> Any:
        with self._open(key, ()) as window:
            return load_plain(window)

    def read(self, key: str, slab: Slab) -> Tensor:
        (_, dtype), (start, stop) = self.form(key), np.array(slab, dtype=np.int64)
        bounds = self._bounds[key]
        lows, highs = np.maximum(bounds[:, 0], start), np.minimum(bounds[:, 1], stop)
        shape, parts = tuple(stop - start), []
        for n in np.flatnonzero((lows < highs).all(axis=1)):
            place = tuple(map(slice, lows[n] - start, highs[n] - start))
            parts.append((place, self._read_part(key, bounds[n], lows[n], highs[n])))
        if len(parts) == 1 and parts[0][1].shape == shape:
            return parts[0][1].contiguous()
        whole, covered = torch.empty(shape, dtype=dtype), np.zeros(shape, dtype=np.uint8)
        for place, part in parts:
            whole[place] = part
            covered[place] += 1
        if (covered != 1).any():
            raise UnreadableError(f"{self.folder}: a part of {key} is missing, or stored twice")
        return whole

    def _read_part(self, key: str, bounds: np.ndarray, low: np.ndarray, high: np.ndarray) -> Tensor:
        origin = tuple(bounds[0].tolist())
        with self._open(key, origin) as window:
            if (key, origin) not in self._chunks:
                if len(self._chunks) >= _OPEN_CHUNKS:
                    self._chunks.clear()
                self._chunks[key, origin] = _locate(window, tuple(bounds[1] - bounds[0]))
            chunk = self._chunks[key, origin]
            form, strides = chunk.form, np.array(chunk.form.stride(), dtype=np.int64)
            first = (form.storage_offset() + (low - bounds[0]) @ strides) * form.itemsize
            flat = torch.empty(1 + int((high - low - 1) @ strides), dtype=form.dtype)
            window.seek(chunk.data_start + int(first))
            is_inside = first + flat.nbytes <= chunk.data_length and form.dtype == self.form(key)[1]
            if not is_inside or window.readinto(flat.view(torch.uint8).numpy()) != flat.nbytes:
                raise ValueError("its data is cut short, or of another type")
        return flat.as_strided((high - low).tolist(), form.stride())

    @contextmanager
    def _open(self, key: str, origin: tuple[int, ...]) -> Iterator[Any]:
        try:
            place = self._places[key, origin]
            with (self.folder / place.relative_path).open("rb", buffering=0) as file:
                yield _Window(file.fileno(), place.offset, place.length)
        except NeverReadError:
            raise
        except Exception as error:  # Damage shows as nearly any error.
            raise UnreadableError(f"{self.folder}: cannot read {key}: {excerpt(error)}") from None


def _bounds(entry: TensorStorageMetadata) -> np.ndarray:
    """[chunks, 2, axes]: where each starts and stops."""
    boxes = [(chunk.offsets, chunk.sizes) for chunk in entry.chunks]
    return np.array(boxes, dtype=np.int64).reshape(len(boxes), 2, len(entry.size)).cumsum(axis=1)


def _locate(window: Any, shape: tuple[int, ...]) -> _StoredChunk:
    """A chunk is an archive from `torch.save`, whose one record is the raw data."""
    (record,) = (item for item in zipfile.ZipFile(window).infolist() if "/data/" in item.filename)
    window.seek(0)
    form = torch.load(window, map_location="meta", weights_only=True)
    if record.compress_type != zipfile.ZIP_STORED or form.numel() != math.prod(shape):
        raise ValueError("it is compressed, or not of the stated size")
    window.seek(record.header_offset + 26)  # The lengths of the name and of the padding.
    start = record.header_offset + 30 + sum(struct.unpack("<HH", window.read(4)))
    return _StoredChunk(form.view(shape), start, record.file_size)
