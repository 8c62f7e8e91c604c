"""torch's distributed checkpoints (DCP), read without running code from their pickles."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import Metadata

from megatron_rl.errors import InputError, NeverReadError
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.util.text import excerpt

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


class AllowListUnpickler(pickle.Unpickler):
    allowed = _ALLOWED

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or name in self.allowed.get(module, "").split()):
            raise NeverReadError(f"loading it would run code ({excerpt(f'{module}.{name}')})")
        return super().find_class(module, name)


def read_metadata(folder: Path) -> Metadata:
    path = folder / ".metadata"
    try:
        with path.open("rb") as file:
            metadata = AllowListUnpickler(file).load()
        files = {place.relative_path for place in metadata.storage_data.values()}
    except FileNotFoundError:
        raise InputError(f"{folder} is not a torch_dist checkpoint: it has no .metadata") from None
    except Exception as error:  # A damaged pickle fails in nearly any way.
        kind = NeverReadError if isinstance(error, NeverReadError) else InputError
        raise kind(f"cannot read {path}: {excerpt(error, 200)}") from None
    for name in sorted(files):
        if Path(name).name != name or not (folder / name).is_file():
            raise InputError(f"{folder} lacks the file {excerpt(name)}")
    return metadata


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *arguments: Any) -> Any:
        """torch reports a failed write as an assertion. Its cause must be found before the error
        goes to the other ranks, since pickling drops it."""
        try:
            return super().write_data(*arguments)
        except RuntimeError as error:
            cause = error.__context__
            while cause and not isinstance(cause, OSError):
                cause = cause.__context__
            raise (cause or error) from None


def write_tensors(tensors: dict[str, Any], folder: Path, ranks: Ranks, planner: Any = None) -> None:
    """Collective."""
    # Never its CUDA streams, which would mix with training's in a background save.
    writer = _Writer(folder, per_thread_copy_ahead=0)
    with plain_errors():
        dcp.save(
            tensors,
            storage_writer=writer,
            planner=planner,
            process_group=ranks.group,
            no_dist=ranks.group is None,
        )


def prepare_write(
    tensors: dict[str, torch.Tensor], folder: Path, ranks: Ranks, copy: bool
) -> Callable[[], None]:
    """Returns the call that writes them. With `copy`, they may change before it runs."""
    if copy:
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
    return lambda: write_tensors(tensors, folder, ranks)


def read_tensors(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """Fills whole tensors in place."""
    stored = read_metadata(folder).state_dict_metadata  # torch unpickles it again, unguarded.
    for key, tensor in tensors.items():
        entry = stored.get(key)
        if not isinstance(entry, dcp.TensorStorageMetadata) or entry.size != tensor.shape:
            raise InputError(f"{folder} has no tensor {key} of the shape {tuple(tensor.shape)}")
    with plain_errors():
        dcp.load(tensors, storage_reader=dcp.FileSystemReader(folder), no_dist=True)


@contextmanager
def plain_errors() -> Iterator[None]:
    """DCP wraps the ranks' errors in one that `except Exception` lets through."""
    try:
        yield
    except dcp.CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None
