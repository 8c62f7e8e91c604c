"""Keeps the workers, and sees to it that an episode never pays for another's fault.

When a worker that several episodes share hangs or dies, nobody is blamed. The jobs that were in
flight run again, spread over fresh workers, until the one at fault fails in a worker of its own.
"""

import asyncio
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from megatron_rl.episodes.workers.wire import Answer, Expire, Job, Leave, UserCode, receive, send
from megatron_rl.runtime.device import environment_with_own_gpu
from megatron_rl.util.child import START_SECONDS, Child

TimeLeft = Callable[[float], float]  # From the seconds since a job was sent.

_GRACE_SECONDS = 2  # For a late job to be cancelled, before its process is killed.
_FAIR_STALL = 0.25  # The share of a job's time that other jobs may take from it.
_HEIRS = 8  # The jobs of a lost worker are spread over so many new ones.


class EpisodeFailure(Exception):
    """The episode cannot go on, and is left unscored."""


class Lost(Exception):
    """The job has to run again in another worker."""


class Worker:
    def __init__(self, code: UserCode, environment: dict[str, str]) -> None:
        self.seats: set[int] = set()
        self.is_retired = False  # It takes no new seats, and ends when the last has left.
        self.suspects: list[int] = []  # The seats that had a job in flight when it was lost.
        self.heirs: dict[int, Worker] = {}
        self._served: set[int] = set()
        self._pending: dict[int, tuple[int, asyncio.Future[Answer | None]]] = {}
        self._numbers = count()
        self._verdict: Answer | None = None  # Once it is gone: what a guilty job is told.
        self._child: Child | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._loading = asyncio.create_task(self._load(code, environment))

    @property
    def is_gone(self) -> bool:
        return self._verdict is not None

    async def ask(
        self, seat: int, method: str, arguments: tuple[Any, ...], left: TimeLeft
    ) -> Answer:
        if problem := await asyncio.shield(self._loading):
            raise EpisodeFailure(problem)
        if self.is_gone:
            raise Lost
        number, sent = next(self._numbers), time.monotonic()
        self._send(Job(number, seat, method, arguments, sent))
        pending = asyncio.get_running_loop().create_future()
        self._pending[number] = seat, pending
        self._served.add(seat)
        while not pending.done() and (seconds := left(time.monotonic() - sent)) > 0:
            await asyncio.wait([pending], timeout=seconds)
        elapsed = time.monotonic() - sent
        if not pending.done():
            self._send(Expire(number))
            await asyncio.wait([pending], timeout=_GRACE_SECONDS)
        answer, is_shared = pending.result() if pending.done() else None, len(self._served) > 1
        was_held_up = answer and answer.is_late and answer.stalled > _FAIR_STALL * elapsed
        if answer is None or (was_held_up and is_shared):
            self._lose(Answer(is_late=True), seat)
            if is_shared or not self.seats:
                raise Lost
            assert self._verdict
            answer = self._verdict._replace(is_left_running=True)
        self.is_retired |= answer.is_left_running
        return answer._replace(seconds=elapsed)

    def leave(self, seat: int) -> None:
        self.seats.discard(seat)
        self._send(Leave(seat))
        if self.is_retired and not self.seats:
            self.end()

    def end(self) -> None:
        self._loading.cancel()
        self._lose(Answer(error="its process was ended"))

    async def _load(self, code: UserCode, environment: dict[str, str]) -> str | None:
        """Returns the cause, if the worker cannot be used."""
        ours, theirs = socket.socketpair()
        reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        try:
            with theirs:
                module = "megatron_rl.episodes.workers.main"
                self._child = Child(module, theirs.fileno(), environment)
            self._send(code)
            problem = await asyncio.wait_for(receive(reader), START_SECONDS)
        except TimeoutError:
            problem = f"it did not load within {START_SECONDS} s"
        except (EOFError, OSError) as error:
            problem = self._describe_end() if self._child else str(error)
        if problem:
            self._lose(Answer(error=problem))
        else:
            self._reading = asyncio.create_task(self._read(reader))
        return problem

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(EOFError, OSError):
            while True:
                answer = await receive(reader)
                if self.is_gone:
                    return
                self._pending.pop(answer.job)[1].set_result(answer)
        self._lose(Answer(error=self._describe_end()))

    def _describe_end(self) -> str:
        assert self._child
        return f"its process ended with status {self._child.kill()}"

    def _lose(self, verdict: Answer, *suspects: int) -> None:
        if self.is_gone:
            return
        self._verdict, self.is_retired = verdict, True
        self.suspects = sorted({*suspects, *(seat for seat, _ in self._pending.values())})
        if self._child:
            self._child.kill()
        if self._writer:
            self._writer.close()
        for _, pending in self._pending.values():
            pending.set_result(None)

    def _send(self, message: object) -> None:
        if self._writer:
            send(self._writer, message)


class Pool:
    """Its methods run on the episodes' event loop. Workers start when they are first needed."""

    def __init__(self, code: UserCode, size: int) -> None:
        self.seat_numbers = count()
        self._code, self._size, self._environment = code, size, _environment(code)
        self._workers: list[Worker] = []

    def place(self, seat: int, previous: Worker | None) -> Worker:
        """Returns the worker for a seat that is new, or that has had to leave its last one."""
        self._workers = [worker for worker in self._workers if not worker.is_gone]
        if previous and seat in previous.suspects:
            number = previous.suspects.index(seat) % _HEIRS
            if (worker := previous.heirs.get(number)) is None or worker.is_gone:
                worker = previous.heirs[number] = self._start()
                worker.is_retired = True
        else:
            usable = [worker for worker in self._workers if not worker.is_retired]
            worker = min(usable, key=lambda one: len(one.seats), default=None)
            if worker is None or (worker.seats and len(usable) < self._size):
                worker = self._start()
        worker.seats.add(seat)
        return worker

    def close(self) -> None:
        while self._workers:
            self._workers.pop().end()

    def _start(self) -> Worker:
        self._workers.append(Worker(self._code, self._environment))
        return self._workers[-1]


def _environment(code: UserCode) -> dict[str, str]:
    environment = environment_with_own_gpu()
    # A cluster's proxy cannot reach this machine's loopback, and must not see an episode's URL.
    exempt = environment.get("no_proxy") or environment.get("NO_PROXY")
    exempt = exempt if exempt == "*" else ",".join(filter(None, (exempt, "127.0.0.1")))
    environment |= {"no_proxy": exempt, "NO_PROXY": exempt}
    if not all(isinstance(one, str | None) for one in (*code.tools, code.environment, code.agent)):
        # A pickled function names its module, which the worker must find as this process did.
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return environment
