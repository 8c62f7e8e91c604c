"""The weights on their way into vLLM, and the copy that an off-policy run keeps of them."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.backends.protocols import TensorShapes
from megatron_rl.checkpoint.dcp_io import prepare_write, read_tensors
from megatron_rl.errors import RunError
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.ranks import Ranks

NamedTensors = Iterable[tuple[str, Tensor]]


def checked(tensors: NamedTensors, shapes: TensorShapes) -> Iterator[tuple[str, Tensor]]:
    """vLLM joins several tensors in one parameter, and would not notice that one is missing."""
    missing = set(shapes)
    for name, tensor in tensors:
        missing.remove(name)
        yield name, tensor
    if missing:
        raise RunError(f"the sync to vLLM lacks the tensor {min(missing)}")


class KeptWeights:
    """The last sync's tensors, shared out over the hosts' memory.

    vLLM's own are repacked, perhaps quantized, and of no use to a run in another layout.
    """

    def __init__(self, shapes: TensorShapes, ranks: Ranks) -> None:
        self.restored_version: int | None = None  # Set while vLLM has other weights than these.
        self._shapes, self._ranks, self._keepers = shapes, ranks, dict[str, int]()
        emptiest_first = [(0, rank) for rank in range(ranks.size)]
        for name, (shape, _) in shapes.items():
            held, self._keepers[name] = emptiest_first[0]
            heapq.heapreplace(emptiest_first, (held + shape.numel(), self._keepers[name]))
        self._own = {
            name: torch.empty(shape, dtype=dtype)
            for name, (shape, dtype) in shapes.items()
            if self._keepers[name] == ranks.rank
        }

    def keeping(self, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        self.restored_version = None
        for name, tensor in tensors:
            if name in self._own:
                self._own[name].copy_(tensor)
            yield name, tensor

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """Collective. Yields all of them on every rank."""
        self._ranks.barrier()  # Only the host may wait long.
        for name, (shape, dtype) in self._shapes.items():
            tensor = torch.empty(shape, dtype=dtype, device=current_device())
            if name in self._own:
                tensor.copy_(self._own[name])
            dist.broadcast(tensor, self._keepers[name])
            yield name, tensor

    def tensors(self) -> dict[str, Tensor]:
        return self._own

    def set_version(self, version: int) -> None:
        """vLLM gets them when it next generates, as a rank that has failed calls this alone."""
        self.restored_version = version

    def prepare_save(self, folder: Path, ranks: Ranks, *, copy: bool) -> Callable[[], None]:
        return prepare_write(self._own, folder, ranks, copy)

    def load(self, folder: Path) -> None:
        read_tensors(self._own, folder)
