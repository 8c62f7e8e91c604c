"""Measures the current weights' loss on held-out demonstrations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from megatron_rl.algorithms.columns import LOG_PROB, OLD
from megatron_rl.backends.protocols import Actor
from megatron_rl.batch.packing import pack
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.checkpoint.manifest import RunState
from megatron_rl.config import EvalConfig
from megatron_rl.data.stream import IndexedRows
from megatron_rl.record import Record
from megatron_rl.runtime.ranks import Ranks

_ROWS_AT_ONCE = 256  # On a replica, so that a set of any size takes little memory.


@dataclass(frozen=True)
class HeldOutLoss:
    """The trainer scores the rows. Where no rank has one, the generator does."""

    settings: EvalConfig
    sets: Mapping[str, IndexedRows[Record]]
    actor: Actor
    ranks: Ranks
    learns: bool

    def evaluate(self, state: RunState) -> dict[str, float]:
        """Collective over the job. Returns each set's mean NLL a trained token."""
        if not self.learns:
            self.actor.sync_weights(state.policy_version)
        metrics = {}
        for name, rows in self.sets.items():
            # Several ranks of a replica may have its sums, and one of them counts.
            by_replica = dict(self.ranks.concatenate(self._own_sums(rows)))
            totals, counts = zip(*by_replica.values(), strict=True)
            metrics[f"eval/{name}/loss"] = math.fsum(totals) / sum(counts)
        if self.actor.trainer:
            self.actor.trainer.take_flops()  # They would count as the next step's.
        return metrics

    def _own_sums(self, rows: IndexedRows[Record]) -> list[tuple[int, tuple[float, int]]]:
        """Returns this replica's number, NLL and count of tokens, if this rank has them."""
        trainer, total, count = self.actor.trainer, 0.0, 0
        if not (trainer if self.learns else self.actor.generator):
            return []
        replicas = trainer.replicas if trainer else self.actor.generator.info.data_parallel
        size = _ROWS_AT_ONCE * replicas.size
        for first in range(0, len(rows), size):
            own = range(first + replicas.rank, min(first + size, len(rows)), replicas.size)
            segments = [segment for place in own for segment in rows[place].bare_segments()]
            log_probs = self._score(TokenBatch(segments))
            if log_probs is not None:
                total, count = total - float(log_probs.double().sum()), count + len(log_probs)
        return [(replicas.rank, (total, count))] if count else []

    def _score(self, batch: TokenBatch) -> Tensor | None:
        if trainer := self.actor.trainer:
            plans = pack(batch, trainer.packing, trainer.device)
            return trainer.scorers[OLD](plans, [LOG_PROB]).get(LOG_PROB)
        return self.actor.generator.score(batch, 1.0)
