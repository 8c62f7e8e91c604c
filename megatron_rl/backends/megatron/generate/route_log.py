"""Keeps the experts that generation chose, for routing replay."""

from collections import defaultdict

import numpy as np

from megatron_rl.engine.scheduler import Chunk
from megatron_rl.engine.sequences import Prefix, Sequence
from megatron_rl.runtime.ranks import Ranks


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

    def latest(self, sequence: Sequence, count: int, stages: Ranks) -> np.ndarray:
        """Collective over the pipeline. Returns the routes of the last so many inputs, or fewer."""
        rows = self._rows[sequence.prefix] + self._rows[sequence][: len(sequence.response)]
        return np.concatenate(stages.gather(np.stack(rows[-count:])), axis=1).astype(np.int16)

    def clear(self) -> None:
        self._rows.clear()
