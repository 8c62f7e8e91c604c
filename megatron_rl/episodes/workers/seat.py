"""A place in a worker, which moves to another when that one is lost."""

import asyncio
from typing import Any, NamedTuple

from megatron_rl.episodes.workers.pool import EpisodeFailure, Lost, Pool, TimeLeft, Worker
from megatron_rl.episodes.workers.wire import Answer


class _Done(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    left: TimeLeft
    answer: Answer


class Seat:
    """After a move, it repeats its earlier jobs, and so brings an environment back to its state."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._number = pool, next(pool.seat_numbers)
        self._worker: Worker | None = None
        self._previous: Worker | None = None
        self._history: list[_Done] = []
        self._moving = asyncio.Lock()

    def __enter__(self) -> "Seat":
        return self

    def __exit__(self, *_: object) -> None:
        self._leave(self._worker)

    async def ask(self, method: str, *arguments: Any, seconds: float) -> Answer:
        while True:
            try:
                return await self.ask_once(method, arguments, lambda elapsed: seconds - elapsed)
            except Lost:
                continue

    async def ask_once(self, method: str, arguments: tuple[Any, ...], left: TimeLeft) -> Answer:
        """Raises Lost if the job was cut short, perhaps by another seat's fault."""
        async with self._moving:
            worker = self._worker or await self._move()
        answer = await self._ask(worker, method, arguments, left)
        if worker is not self._worker:  # A job beside this one has moved the seat.
            raise Lost
        if answer.is_left_running:
            worker.suspects = []  # The fault is known, so the seat may share a worker again.
            self._leave(worker)
        elif not answer.is_late:
            self._history.append(_Done(method, arguments, left, answer))
        return answer

    async def _move(self) -> Worker:
        worker = self._worker = self._pool.place(self._number, self._previous)
        for method, arguments, left, then in self._history:
            now = await self._ask(worker, method, arguments, left)
            if (now.value, now.error, now.is_late) != (then.value, then.error, False):
                raise EpisodeFailure(
                    "its worker was lost, or held a call past --tool-timeout, and in a new one the "
                    "environment did not give the same results again"
                )
        return worker

    async def _ask(
        self, worker: Worker, method: str, arguments: tuple[Any, ...], left: TimeLeft
    ) -> Answer:
        try:
            return await worker.ask(self._number, method, arguments, left)
        except Lost:
            self._leave(worker)
            raise

    def _leave(self, worker: Worker | None) -> None:
        if worker and worker is self._worker:
            self._worker, self._previous = None, worker
            worker.leave(self._number)
