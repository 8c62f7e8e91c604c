"""What a thread needs in order to save a step as the main thread would have at that step's end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ThreadState:
    """A user's loss or advantage function may have drawn random numbers since."""

    rng: Tensor
    gpu: int | None = None
    gpu_rng: Tensor | None = None

    @classmethod
    def now(cls) -> "ThreadState":
        if not torch.cuda.is_available():
            return cls(torch.get_rng_state())
        return cls(torch.get_rng_state(), torch.cuda.current_device(), torch.cuda.get_rng_state())

    @contextmanager
    def restored(self) -> Iterator[None]:
        torch.set_rng_state(self.rng)
        if self.gpu is None or self.gpu_rng is None:
            yield
            return
        torch.cuda.set_device(self.gpu)
        torch.cuda.set_rng_state(self.gpu_rng)
        # The main stream may be waiting for a rank that has failed.
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
