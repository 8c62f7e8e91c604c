"""Stored tensors that are only passed on to the export, such as a vision tower's."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from megatron_rl.models.stored.slices import Slice, read_whole
from megatron_rl.util.text import counted


class Untrained:
    """Tensors that only the export needs. They can be large, so they stay in their files."""

    def __init__(self, slices: Mapping[str, Slice] | None = None) -> None:
        self.slices = dict(sorted((slices or {}).items()))
        self._written: dict[str, tuple[int, ...]] = {}  # What identifies each file, by its name.

    def __len__(self) -> int:
        return len(self.slices)

    def tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors. Quantized ones become `dtype`, and the others keep their bits."""
        return ((name, read_whole(stored, dtype)) for name, stored in self.slices.items())

    def notes(self) -> list[str]:
        if not self.slices:
            return []
        count, first = counted(len(self), "tensor"), next(iter(self.slices))
        return [f"exports pass on {count} that training does not use, such as {first}"]

    def save(self, checkpoint: Path, write: Callable[[], Sequence[str]]) -> list[str]:
        """Returns the files' names, as `write` does. It runs only where hard links will not do."""
        if not (self._written and all(self._link(checkpoint, name) for name in self._written)):
            for name in self._written:  # Writing to a link would change the earlier checkpoint.
                (checkpoint / name).unlink(missing_ok=True)
            self._written = {name: _identity(checkpoint / name) for name in write()}
        return list(self._written)

    def _link(self, checkpoint: Path, name: str) -> bool:
        """The last checkpoint has since been renamed, so every neighbour is searched."""
        for earlier in checkpoint.parent.glob(f"*/{name}"):
            with suppress(OSError):  # Some file systems have no hard links.
                if _identity(earlier) == self._written[name]:
                    os.link(earlier, checkpoint / name)
                    return True
        return False


def _identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
