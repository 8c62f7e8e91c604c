"""Keeps a trainer's tensors in host memory between their uses."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class HostResident:
    """It frees and restores whole storages, so DDP's and the optimizer's views stay valid.

    The host has the current values except during an update, and so a save needs no device memory.
    """

    def __init__(
        self, weights: Iterable[Tensor], state: Iterable[Tensor], gradients: Iterable[Tensor]
    ) -> None:
        self._weights, self._gradients = _bytes_of(weights), _bytes_of(gradients)
        self._kept = _bytes_of(state) | self._weights
        self._copies = {
            key: torch.empty_like(own, device="cpu", pin_memory=own.is_cuda).copy_(own)
            for key, own in self._kept.items()
        }
        _free(self._kept | self._gradients)

    def on_host(self, tensor: Tensor) -> Tensor:
        """Returns the same view of the host's copy."""
        if (copy := self._copies.get(tensor.untyped_storage()._cdata)) is None:
            return tensor
        place = copy.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(*place)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        with self._on_device(self._weights):
            yield

    @contextmanager
    def training(self) -> Iterator[None]:
        """The gradients start out undefined."""
        with self._on_device(self._kept | self._gradients):
            yield
            for key, own in self._kept.items():
                self._copies[key].copy_(own)

    @contextmanager
    def _on_device(self, tensors: dict[int, Tensor]) -> Iterator[None]:
        for key, own in tensors.items():
            own.untyped_storage().resize_(own.numel())
            if key in self._copies:
                own.copy_(self._copies[key], non_blocking=True)
        try:
            yield
        finally:
            _free(tensors)


def _bytes_of(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """Returns each storage once. One that is mapped from a file is in host memory for good."""
    storages = ((tensor.untyped_storage(), tensor) for tensor in tensors)
    return {
        storage._cdata: tensor.new_empty(0, dtype=torch.uint8).set_(storage)
        for storage, tensor in storages
        if storage.resizable()
    }


def _free(tensors: dict[int, Tensor]) -> None:
    for own in tensors.values():
        own.untyped_storage().resize_(0)
