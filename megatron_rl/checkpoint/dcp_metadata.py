"""Reads a torch_dist checkpoint's `.metadata`, a pickle, without running code from it."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import Metadata

from megatron_rl.errors import InputError
from megatron_rl.text import excerpt

_ALLOWED = {
    "builtins": "set frozenset",
    "collections": "OrderedDict",
    "pathlib": "PosixPath PurePosixPath",
    "pathlib._local": "PosixPath PurePosixPath",
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo _StoragePrefix",
    "torch.distributed.checkpoint.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata "
    "MetadataIndex StorageMeta TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.planner": "BytesIOWriteData SavePlan TensorWriteData WriteItem "
    "WriteItemType",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or name in _ALLOWED.get(module, "").split()):
            raise InputError(f"loading it would run code ({excerpt(f'{module}.{name}')})")
        return super().find_class(module, name)


def read_metadata(folder: Path) -> Metadata:
    path = folder / ".metadata"
    try:
        with path.open("rb") as file:
            metadata = _Unpickler(file).load()
        files = {place.relative_path for place in metadata.storage_data.values()}
    except FileNotFoundError:
        raise InputError(f"{folder} is not a torch_dist checkpoint: it has no .metadata") from None
    except Exception as error:  # A damaged pickle fails in nearly any way.
        raise InputError(f"cannot read {path}: {excerpt(error, 200)}") from None
    for name in sorted(files):
        if Path(name).name != name or not (folder / name).is_file():
            raise InputError(f"{folder} lacks the file {excerpt(name)}")
    return metadata
