"""Keeps the experts that generation chose, for routing replay."""

from collections import defaultdict

import numpy as np

from megatron_rl.engine.scheduler import Chunk
from megatron_rl.engine.sequences import Prefix, Sequence
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Routes


class RouteLog:
    """Holds this stage's choices for each input token, as [its layers, experts a token]."""

    def __init__(self) -> None:
        self._rows: defaultdict[Prefix | Sequence, list[np.ndarray]] = defaultdict(list)

    def add(self, chunks: list[Chunk], table: np.ndarray) -> None:
        """A token that is computed again takes its new choice, which the later tokens then see."""
        table, first = table.copy(), 0  # The rows would otherwise hold on to pinned memory.
        for owner, start, stop in chunks:
            self._rows[owner][start:stop] = table[first : first + stop - start]
            first += stop - start

    def routes_of(self, sequences: list[Sequence], stages: Ranks) -> list[Routes]:
        """Collective over the pipeline."""
        rows = self._rows
        own = [np.stack(rows[s.prefix] + rows[s][: len(s.response)]) for s in sequences]
        by_stage = stages.concatenate([own])
        return [Routes.of(np.concatenate(parts, axis=1)) for parts in zip(*by_stage, strict=True)]

    def clear(self) -> None:
        self._rows.clear()
