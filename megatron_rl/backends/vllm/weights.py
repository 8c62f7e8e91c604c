"""The weights on their way into vLLM, and the copy that an off-policy run keeps of them."""

import heapq
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.backends.protocols import TensorShapes
from megatron_rl.checkpoint.dcp_io import prepare_write, read_tensors
from megatron_rl.errors import RunError
from megatron_rl.models.export import NamedTensors
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.ranks import Ranks


def checked(tensors: NamedTensors, shapes: TensorShapes) -> Iterator[tuple[str, Tensor]]:
    """vLLM joins several tensors in one parameter, and would not notice that one is missing."""
    missing = set(shapes)
    for name, tensor in tensors:
        missing.remove(name)
        yield name, tensor
    if missing:
        raise RunError(f"the sync to vLLM lacks the tensor {min(missing)}")


@contextmanager
def checking_parameters(model: Any, *, is_quantized: bool) -> Iterator[None]:
    """vLLM's update succeeds whatever it lacks or drops, though its model knows what it loaded."""
    load_weights, sent, loaded = model.load_weights, set[str](), set[str]()
    # It derives latent attention's W_UK_T and W_UV itself, and the scales of quantized weights.
    needed = {name for name, _ in model.named_parameters() if ".mla_attn.W_" not in name}
    if is_quantized:
        needed = {name for name in needed if name.endswith(("weight", "bias"))}

    def noted(tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            sent.add(name)
            yield name, tensor

    def noting(tensors: NamedTensors) -> set[str]:
        try:
            loaded.update(load_weights(noted(tensors)))
        except KeyError as error:
            raise _without_a_place(error.args[0]) from error
        return loaded

    model.load_weights = noting
    try:
        yield
    finally:
        model.load_weights = load_weights
    if missing := needed - loaded:
        raise RunError(f"the sync gave vLLM nothing for its parameter {min(missing)}")
    in_layers = {name.partition("layers.")[2] for name in loaded}  # Its prefixes are its own.
    for name in sorted(sent):
        layer, _, kind = name.partition("layers.")[2].rpartition(".")
        if kind == "bias" and f"{layer}.weight" in in_layers and f"{layer}.bias" not in in_layers:
            raise _without_a_place(name)


def name_loaders(model: Any) -> None:
    """vLLM's update asks each parameter's loader for its name, which MiniMax's norms' lack."""
    for parameter in model.parameters():
        if isinstance(loader := getattr(parameter, "weight_loader", None), partial):
            vars(loader)["__name__"] = "weight_loader"


def _without_a_place(name: str) -> RunError:
    return RunError(f"vLLM's model has no place for {name}; use --rollout-backend native")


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
