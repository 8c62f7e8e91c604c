"""Models that score tokens and never train: the KL reference and the teacher."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_rl.models.source import ModelSource


@dataclass(frozen=True)
class ModelOrigin:
    """The weights are a torch_dist checkpoint's if there is one, and else the source's own."""

    source: ModelSource
    checkpoint: Path | None = None


@dataclass(frozen=True)
class FrozenModel:
    """`model` scores only inside `in_use()`."""

    model: Any
    in_use: Callable[[], AbstractContextManager[Any]] = nullcontext

    @classmethod
    def of(cls, model: torch.nn.Module, *, offloaded: bool) -> "FrozenModel":
        return cls(model, _HostCopy(model).on_device) if offloaded else cls(model)


class _HostCopy:
    """Keeps a model's weights in host memory. They never change, so nothing is copied back."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._copies = {
            weight: torch.empty_like(weight, device="cpu", pin_memory=weight.is_cuda).copy_(weight)
            for weight in model.requires_grad_(False).parameters()
        }
        self._free_device()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        for weight, copy in self._copies.items():
            weight.data = copy.to(weight.device, non_blocking=True)
        try:
            yield
        finally:
            self._free_device()

    def _free_device(self) -> None:
        for weight in self._copies:
            weight.data = weight.new_empty(0)
