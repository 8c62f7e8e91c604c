"""Small collectives over an explicit group."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """No group means this process alone."""

    group: dist.ProcessGroup | None = None

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    def concatenate(self, items: Sequence[T]) -> list[T]:
        """Every rank's items, in rank order."""
        if self.size == 1:
            return list(items)
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, list(items), group=self.group)
        return [item for part in parts for item in part]

    def broadcast(self, value: T, root: int) -> T:
        """The root's value. Over gloo only."""
        if self.group is None:
            return value
        content = bytearray(pickle.dumps(value) if self.rank == root else b"")
        length = self.concatenate([len(content)])[root]
        content = content or bytearray(length)
        self.group.broadcast(torch.frombuffer(content, dtype=torch.uint8), root).wait()
        return value if self.rank == root else pickle.loads(content)

    def barrier(self) -> None:
        self.concatenate([])


def stack_over(group: dist.ProcessGroup | None, tensor: Tensor) -> Tensor:
    """Every rank's tensor, along a new first axis."""
    if group is None or group.size() == 1:
        return tensor[None]
    parts = [tensor.new_empty(tensor.shape) for _ in range(group.size())]
    dist.all_gather(parts, tensor.contiguous(), group=group)
    return torch.stack(parts)
