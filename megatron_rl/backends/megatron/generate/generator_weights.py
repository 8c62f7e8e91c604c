"""The generator's own weights, in a form that any other layout can load."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from megatron_rl.backends.megatron.generate.generator import MegatronGenerator
from megatron_rl.backends.megatron.model.adapters import trained_parameters
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.backends.megatron.state.checkpoint_io import prepare_write, read_into
from megatron_rl.backends.megatron.weights.blocks import adapter_pieces, checkpoint_pieces
from megatron_rl.runtime.ranks import Ranks


@dataclass(frozen=True)
class MegatronGeneratorWeights:
    generator: MegatronGenerator

    def tensors(self) -> dict[str, Tensor]:
        return {name: p.data for name, p in trained_parameters(self.generator.model).items()}

    def set_version(self, version: int) -> None:
        self.generator.set_version(version)

    def prepare_save(self, folder: Path, ranks: Ranks, *, copy: bool) -> Callable[[], None]:
        return prepare_write(self._pieces(ranks), {}, folder, ranks, copy)

    def load(self, folder: Path) -> None:
        read_into(self._pieces(self.generator.info.ranks), folder)

    def _pieces(self, ranks: Ranks) -> list[ShardedTensor]:
        model = self.generator.model
        if pairs := adapter_pieces(model):
            return list(pairs.values())
        tp = Topology.of(model).tp
        return checkpoint_pieces(self.tensors(), model.architecture, tp, ranks)
