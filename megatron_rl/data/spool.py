"""Rows that one rank of a node writes to disk, and that all of its ranks read."""

import os
import pickle
from array import array
from collections.abc import Callable
from typing import Any, TypeVar

from megatron_rl.runtime.node import Node

T = TypeVar("T")


class Spool:
    """The file has no name and only this job writes it, so its pickles are the job's own."""

    def __init__(self, node: Node) -> None:
        self._node, self._file = node, node.scratch_file()
        self._ends = array("q", [0])

    def fill(self, write: Callable[[], T]) -> T:
        """Collective. Runs `write`, which appends the rows, once a node, and returns its result."""

        def write_all() -> tuple[T, "array[int]"]:
            result = write()
            self._file.flush()
            return result, self._ends

        result, self._ends = self._node.once(write_all)
        return result

    def append(self, row: object) -> None:
        self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(row)))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, place: int) -> Any:
        start, end = self._ends[place], self._ends[place + 1]
        self._file.flush()
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))
