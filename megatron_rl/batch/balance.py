"""Cuts a list of samples into runs of equal cost. Runs keep a group's samples together."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from megatron_rl.batch.table import Integers


class Lengths(Protocol):
    """An entry for each sample."""

    @property
    def prompt_key(self) -> Integers: ...

    @property
    def prompt_length(self) -> Integers: ...

    @property
    def response_length(self) -> Integers: ...


@dataclass(frozen=True)
class Costs:
    """A sample that follows one with the same prompt pays for that only if it starts a run."""

    totals: list[int]  # Of the samples before each place, taken as one run.
    restarts: list[int]  # What a run pays on top of that for starting at each place.

    @classmethod
    def of(
        cls, samples: Lengths, shares_prompts: bool, pairs_per_token: int | None = None
    ) -> "Costs":
        """Counts tokens. With `pairs_per_token`, it counts in pairs of a query and a key instead:
        those of attention, and so many for the rest of each token's work.
        """
        prefix, own = samples.prompt_length - 1, samples.response_length
        if pairs_per_token is not None:
            own = own * (pairs_per_token + prefix) + own * (own + 1) // 2
            prefix = prefix * pairs_per_token + prefix * (prefix + 1) // 2
        is_repeat = np.zeros(len(own), np.bool_)
        if shares_prompts:
            is_repeat[1:] = samples.prompt_key[1:] == samples.prompt_key[:-1]
        totals = np.cumsum(own + prefix * ~is_repeat)
        return cls([0, *totals.tolist()], (prefix * is_repeat).tolist())

    def __len__(self) -> int:
        return len(self.restarts)

    def fill(self, limit: int, most_runs: int | None = None) -> list[range]:
        """Returns runs as long as the limit allows. A sample that passes it is a run of its own."""
        runs: list[range] = []
        start = 0
        while start < len(self) and len(runs) != most_runs:
            room = limit + self.totals[start] - self.restarts[start]
            stop = max(bisect_right(self.totals, room) - 1, start + 1)
            runs.append(range(start, stop))
            start = stop
        return runs

    def split(self, parts: int) -> list[range]:
        """Returns so many runs, the dearest as cheap as it can be. The last ones may be empty."""
        limits = range(self.totals[-1] + 1)
        least = bisect_left(limits, True, key=lambda n: len(self.fill(n, parts + 1)) <= parts)
        runs = self.fill(least)
        return runs + [range(len(self), len(self))] * (parts - len(runs))
