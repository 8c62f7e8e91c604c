"""A trainer that waits in host memory, with its optimizer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_rl.algorithms.columns import OLD
from megatron_rl.backends.frozen import FrozenModel
from megatron_rl.backends.host_resident import HostResident
from megatron_rl.backends.megatron.model.adapters import trained_parameters
from megatron_rl.backends.megatron.model.topology import gather_updated_weights
from megatron_rl.backends.megatron.parameters import local_parameters
from megatron_rl.backends.megatron.state.sharded_state import read_optimizer_step
from megatron_rl.backends.megatron.train.trainer import MegatronTrainer
from megatron_rl.backends.protocols import UpdateResult, Work
from megatron_rl.runtime.ranks import Ranks


class HostResidentTrainer(MegatronTrainer):
    """All that needs a view of the tensors is worked out once, while they are on the device."""

    def __init__(self, *arguments: Any, shares_base: bool) -> None:
        super().__init__(*arguments)
        pieces, trained = super()._saved_pieces(), trained_parameters(self.model)
        self._description = super().describe(self._ranks)
        weights = trained if shares_base else trained | local_parameters(self.model)
        self._host = HostResident(
            weights.values(),
            (piece.data for piece in pieces if piece.data.device == self.device),
            (own.main_grad for own in trained.values() if hasattr(own, "main_grad")),
        )
        self._pieces = [replace(piece, data=self._host.on_host(piece.data)) for piece in pieces]
        self.scorers = {OLD: partial(self._score, FrozenModel(self.model, self._host.scoring))}

    def update(self, work: Work) -> UpdateResult:
        with self._host.training():
            result = super().update(work)
            gather_updated_weights(self.wrapped)
        return result

    def end_step(self) -> None:
        self.schedule.step(1)

    def has_finite_weights(self) -> bool:
        with self._host.scoring():
            return super().has_finite_weights()

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        yield

    def describe(self, ranks: Ranks) -> dict[str, Any]:
        optimizer = self._description["optimizer"] | {"step": read_optimizer_step(self.optimizer)}
        return self._description | {"optimizer": optimizer, "schedule": self.schedule.state_dict()}

    def load(self, folder: Path, description: Mapping[str, Any], *, with_optimizer: bool) -> None:
        with self._host.training():
            super().load(folder, description, with_optimizer=with_optimizer)

    def _saved_pieces(self) -> list[ShardedTensor]:
        return list(self._pieces)
