"""Measures how long an event loop was kept from its other tasks."""

import asyncio
import time

_BEAT_SECONDS = 0.05


class Stalls:
    """Adds up the time for which calls held the event loop, while `watch` runs on it."""

    def __init__(self) -> None:
        self._earlier, self._due = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        return self._earlier + max(0.0, time.monotonic() - self._due)

    async def watch(self) -> None:
        while True:
            self._earlier, self._due = self.seconds, time.monotonic() + _BEAT_SECONDS
            await asyncio.sleep(_BEAT_SECONDS)
