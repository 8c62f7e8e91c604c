"""Reads a checkpoint's pickled parts as plain data, and runs none of the code that they name."""

import pickle
import zipfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import IO, Any

import torch

from megatron_rl.checkpoint.dcp_io import AllowListUnpickler
from megatron_rl.errors import NeverReadError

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


class _Record:
    """Stands for an object, and keeps what it would have been built from."""

    def __new__(cls, *arguments: Any) -> "_Record":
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
            return type(name, (_Record,), {})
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
    if isinstance(value, _Record):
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
