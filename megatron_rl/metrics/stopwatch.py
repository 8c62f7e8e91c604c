"""The `time/` metrics."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class Stopwatch:
    """A phase that never runs reports 0, so every step has the same keys."""

    def __init__(self, *phases: str) -> None:
        self.seconds = dict.fromkeys(phases, 0.0)
        self._started: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self._started[phase] = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - self._started.pop(phase)

    def add(self, seconds: Mapping[str, float]) -> None:
        """What another watch has timed, perhaps on another rank."""
        for phase, more in seconds.items():
            self.seconds[phase] += more

    def metrics(self) -> dict[str, float]:
        """A phase that is still running reports its time so far."""
        now = time.perf_counter()
        return {
            f"time/{phase}": seconds + (now - self._started.get(phase, now))
            for phase, seconds in self.seconds.items()
        }
