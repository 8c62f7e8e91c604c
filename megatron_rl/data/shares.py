"""Takes turns among a run's tasks, so that each is always within one prompt of its exact share."""

import math
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction

from megatron_rl.config.tasks import UNNAMED


class Shares:
    """An endless sequence of slots, each of which is one task's.

    A step takes the next so many slots. A prompt's number is the slot that its task's count gives
    it, so the number alone says which task and which row it is.
    """

    def __init__(self, weights: Mapping[str, float] | None = None) -> None:
        exact = {name: Fraction(str(w)) for name, w in sorted((weights or {UNNAMED: 1}).items())}
        shares = {name: weight / sum(exact.values()) for name, weight in exact.items()}
        self.names = tuple(shares)
        self._period = math.lcm(*(share.denominator for share in shares.values()))
        self._in_period = {name: int(share * self._period) for name, share in shares.items()}
        # As much of the period as has been asked for.
        self._tasks: list[str] = []
        self._slots = {name: array("q") for name in shares}

    def share(self, task: str) -> Fraction:
        return Fraction(self._in_period[task], self._period)

    def task_at(self, slot: int) -> str:
        self._reach(slot % self._period + 1)
        return self._tasks[slot % self._period]

    def count_before(self, task: str, slot: int) -> int:
        periods, rest = divmod(slot, self._period)
        self._reach(rest)
        return periods * self._in_period[task] + bisect_left(self._slots[task], rest)

    def slot_of(self, task: str, count: int) -> int:
        """Returns the task's slot that has so many of its others before it."""
        periods, rest = divmod(count, self._in_period[task])
        self._reach(-(-(rest + 1) * self._period // self._in_period[task]))
        return periods * self._period + self._slots[task][rest]

    def counts(self, first: int, slots: int) -> Counter[str]:
        before = self.count_before
        return +Counter({n: before(n, first + slots) - before(n, first) for n in self.names})

    def of_step(self, step: int, groups: int) -> Counter[str]:
        return self.counts(step * groups, groups)

    def _reach(self, length: int) -> None:
        """Balinski and Young's quota method: of those not yet at their share, the most overdue."""
        slots, weights = self._slots, self._in_period
        for slot in range(len(self._tasks), length):
            may = (n for n in self.names if len(slots[n]) * self._period < (slot + 1) * weights[n])
            task = min(may, key=lambda name: Fraction(len(slots[name]) + 1, weights[name]))
            self._tasks.append(task)
            slots[task].append(slot)
