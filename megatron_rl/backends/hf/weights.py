"""Which model the generator samples from: the trained one, or an older copy of it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron_rl.backends.hf.decoder import HFDecoder
from megatron_rl.backends.hf.model import changing_tensors
from megatron_rl.backends.hf.trainer import prepare_write
from megatron_rl.checkpoint.dcp_io import read_tensors
from megatron_rl.runtime.ranks import Ranks


@dataclass(frozen=True)
class HFWeightSync:
    decoder: HFDecoder
    copy: torch.nn.Module | None = None  # Only an off-policy run needs one.

    def run(self, trained: torch.nn.Module, version: int) -> None:
        if self.copy is not None:
            fresh = changing_tensors(trained)
            for name, tensor in changing_tensors(self.copy).items():
                tensor.copy_(fresh[name])
        self.decoder.sample_from(trained if self.copy is None else self.copy, version)


@dataclass(frozen=True)
class CopiedWeights:
    decoder: HFDecoder
    model: torch.nn.Module

    def tensors(self) -> dict[str, torch.Tensor]:
        return changing_tensors(self.model)

    def set_version(self, version: int) -> None:
        self.decoder.sample_from(self.model, version)

    def prepare_save(self, folder: Path, ranks: Ranks, *, copy: bool) -> Callable[[], None]:
        return prepare_write(self.tensors(), folder, ranks, copy)

    def load(self, folder: Path) -> None:
        read_tensors(self.tensors(), folder)
