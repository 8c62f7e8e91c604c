"""A series of jobs that belong in one worker, such as the calls to one environment."""

import asyncio
from typing import Any, NamedTuple

from megatron_rl.util.text import excerpt
from megatron_rl.workers.pool import Pool
from megatron_rl.workers.wire import Answer
from megatron_rl.workers.worker import START_SECONDS, LoadError, TimeLimit, Worker


class NotRestored(Exception):
    """In a new worker, a session's earlier jobs gave other answers."""


class _Done(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    limit: TimeLimit
    answer: Answer


class Session:
    """One that shares its worker may raise Disturbed, and is then begun again alone.

    After a job of its own has ended or blocked the worker, it goes on in another. It first repeats
    its earlier jobs there, and so brings an environment back to its state.
    """

    def __init__(self, pool: Pool, *, is_alone: bool = False) -> None:
        self._pool, self._number, self._is_alone = pool, next(pool.session_numbers), is_alone
        self._worker: Worker | None = None
        self._history: list[_Done] = []
        self._moving = asyncio.Lock()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self._leave()

    async def ask(self, method: str, *arguments: Any, limit: TimeLimit) -> Answer:
        while True:
            async with self._moving:
                worker = self._worker or await self._move()
            answer = await worker.ask(self._number, method, arguments, limit)
            if worker is self._worker:  # Or else a job beside this one has moved the session.
                break
        if answer.is_worker_lost or answer.is_left_running:
            self._leave()
        elif not answer.is_late:
            self._history.append(_Done(method, arguments, limit, answer))
        return answer

    async def _move(self) -> Worker:
        worker = self._worker = await self._pool.place(self._number, is_alone=self._is_alone)
        for method, arguments, limit, then in self._history:
            now = await worker.ask(self._number, method, arguments, limit)
            if (now.value, now.error, now.is_late) != (then.value, then.error, False):
                raise NotRestored
        return worker

    def _leave(self) -> None:
        if worker := self._worker:
            self._worker = None
            self._pool.leave(worker, self._number)


async def describe_code(pool: Pool) -> Any:
    """Has a worker load the user's code, and returns what its host's `describe` found."""
    with Session(pool) as session:
        answer = await session.ask("describe", limit=TimeLimit(START_SECONDS))
    if answer.value is None:
        cause = excerpt(answer.error or f"it took over {START_SECONDS} s", 400)
        raise LoadError(cause + answer.place)
    return answer.value
