"""Keeps the workers of one piece of users' code, and the sessions whose jobs run in them."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from itertools import count
from threading import Thread, current_thread
from typing import Any, NamedTuple, TypeVar

from megatron_rl.util.text import excerpt
from megatron_rl.workers.wire import JobResult
from megatron_rl.workers.worker import START_SECONDS, LoadError, TimeLimit, Worker

T = TypeVar("T")

_MOST_STARTS = 3  # After so many have failed in a row, the rest of the batch does not try.
_LOADING_AT_ONCE = 4
_IDLE_SECONDS = 2  # For which workers beyond the pool's size wait for another session.


class WorkerPool:
    """Sessions share `size` workers, which start when they are first needed. A session that has to
    be alone gets a worker to itself, and the caller bounds how many do at a time.

    Other threads may call `submit`, `describe_code`, `allow_starts` and `close`. The remaining
    methods run on the pool's event loop.
    """

    def __init__(
        self, make_host: Callable[[], Any], size: int, environment: Mapping[str, str]
    ) -> None:
        self.session_numbers = count()
        self._make_host, self._size, self._environment = make_host, size, environment
        self._workers: list[Worker] = []
        self._has_loaded = False
        self._failed_starts: list[str] = []
        self._waiting: list[asyncio.Future[None]] = []  # For a worker to load, or to be left.
        self._shrinking: asyncio.TimerHandle | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._thread = Thread(target=_run, args=[self._loop], name="workers", daemon=True)
            self._thread.start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def describe_code(self) -> Any:
        """Has a worker load the user's code, and returns what its host's `describe` found."""

        async def describe() -> JobResult:
            with Session(self) as session:
                return await session.ask("describe", limit=TimeLimit(START_SECONDS))

        answer = self.submit(describe()).result()
        if answer.value is None:
            cause = excerpt(answer.error or f"it took over {START_SECONDS} s", 400)
            raise LoadError(cause + answer.place)
        return answer.value

    def allow_starts(self) -> None:
        """Forgets the workers that failed to start, as a new batch begins."""
        self._failed_starts = []

    def close(self, also: Callable[[], Awaitable[None]] | None = None) -> None:
        """Cancels all that was submitted, and ends the workers. The pool can be used again."""
        if (loop := self._loop) is None:
            return
        stopped = self.submit(self._stop(also))
        stopped.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
        self._loop = None
        if current_thread() is not self._thread:  # A finalizer runs on any thread.
            stopped.result()

    async def place(self, session: int, *, is_alone: bool) -> Worker:
        """Returns a worker that has loaded the code."""
        while True:
            worker = await self._reserve(session) if is_alone else self._share(session)
            if (problem := await asyncio.shield(worker.loading)) is None:
                self._has_loaded = True
                return worker
            if not self._has_loaded:  # Code that has loaded before may just have had bad luck.
                raise LoadError(problem)

    def leave(self, worker: Worker, session: int) -> None:
        worker.leave(session)
        self._wake()
        if len(self._workers) > self._size and not worker.sessions:
            if self._shrinking:
                self._shrinking.cancel()
            self._shrinking = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._shrink)

    def _share(self, session: int) -> Worker:
        shared = self._usable()[: self._size]
        worker = min(shared, key=lambda one: len(one.sessions), default=None)
        if worker is None or (worker.sessions and len(shared) < self._size):
            worker = self._start()
        worker.sessions.add(session)
        return worker

    async def _reserve(self, session: int) -> Worker:
        """Few workers load at a time, so short sessions take turns in a few, and long get many."""
        while not (worker := next((w for w in self._usable() if not w.sessions), None)):
            if sum(not one.loading.done() for one in self._workers) < _LOADING_AT_ONCE:
                worker = self._start()
                break
            self._waiting.append(change := asyncio.get_running_loop().create_future())
            await change
        worker.reserve(session)
        return worker

    def _usable(self) -> list[Worker]:
        self._workers = [worker for worker in self._workers if not worker.is_gone]
        return [worker for worker in self._workers if not (worker.is_retired or worker.is_reserved)]

    def _start(self) -> Worker:
        if len(self._failed_starts) >= _MOST_STARTS:
            raise LoadError(self._failed_starts[-1])
        self._workers.append(worker := Worker(self._make_host, self._environment))
        worker.loading.add_done_callback(self._count_start)
        return worker

    def _count_start(self, loading: asyncio.Task[str | None]) -> None:
        if not loading.cancelled():
            problem = loading.result()
            self._failed_starts = [*self._failed_starts, problem] if problem else []
        self._wake()

    def _wake(self) -> None:
        while self._waiting:
            if not (change := self._waiting.pop(0)).cancelled():
                change.set_result(None)

    def _shrink(self) -> None:
        for worker in self._usable()[self._size :]:
            if not worker.sessions:
                worker.end()

    async def _stop(self, also: Callable[[], Awaitable[None]] | None) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        while self._workers:
            self._workers.pop().end()
        if also:
            await also()


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


class NotRestored(Exception):
    """In a new worker, a session's earlier jobs gave other answers."""


class _Done(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    limit: TimeLimit
    answer: JobResult


class Session:
    """A series of jobs that belong in one worker, such as the calls to one environment.

    A session that shares its worker may raise Disturbed, and is then begun again alone. After a
    job of its own has ended or blocked the worker, it goes on in another. It first repeats its
    earlier jobs there, and so brings an environment back to its state.
    """

    def __init__(self, pool: WorkerPool, *, is_alone: bool = False) -> None:
        self._pool, self._number, self._is_alone = pool, next(pool.session_numbers), is_alone
        self._worker: Worker | None = None
        self._history: list[_Done] = []
        self._moving = asyncio.Lock()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self._leave()

    async def ask(self, method: str, *arguments: Any, limit: TimeLimit) -> JobResult:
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
