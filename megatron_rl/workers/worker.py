"""One worker, as its rank sees it. A job is blamed for a fault only if it ran alone."""

import asyncio
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from megatron_rl.workers.wire import Expire, JobResult, Leave, WorkerJob, receive, send

START_SECONDS = 600  # Loading users' code may import torch, or a model.

_GRACE_SECONDS = 2  # For a late job to be cancelled, before its process is killed.
_FAIR_STALL = 0.1  # The share of a job's time that other jobs may take from it.
_LOWEST_SIGNAL_STATUS = 256 - 64  # The supervisor exits with 256 less the worker's fatal signal.


class Disturbed(Exception):
    """Another session may have ended this one's worker, or used up its time."""


class LoadError(Exception):
    """No worker could load the user's code."""


@dataclass(frozen=True)
class TimeLimit:
    seconds: float
    uncounted: Callable[[], float] = lambda: 0.0  # The seconds so far that are not the job's.
    stop: asyncio.Future[None] | None = field(default=None, repr=False)  # Ends the job at once.
    can_cancel: bool = True  # Or else a late job is killed without waiting.


def _start_supervisor(channel: int, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Starts `workers/main.py`, and gives it the number of the channel to this process."""
    try:
        return subprocess.Popen(
            [sys.executable, "-u", "-m", "megatron_rl.workers.main", str(channel)],
            bufsize=0,
            stdin=subprocess.PIPE,
            pass_fds=[channel],
            env=environment,
            start_new_session=True,
        )
    except OSError as error:
        raise ChildProcessError(f"no process started ({error.strerror})") from None


def _kill(supervisor: subprocess.Popen[bytes]) -> int:
    """Returns the worker's exit status, which is its own if it had ended already."""
    if supervisor.returncode is None:
        supervisor.communicate(b"x")
    status = supervisor.returncode
    return status - 256 if status >= _LOWEST_SIGNAL_STATUS else status


class Worker:
    def __init__(self, make_host: Callable[[], Any], environment: Mapping[str, str]) -> None:
        self.sessions: set[int] = set()
        self.is_retired = False  # It takes no new session, and ends when the last has left.
        self.is_reserved = False  # For its one session.
        self._served: set[int] = set()  # The sessions that a fault here may be due to.
        self._pending: dict[int, asyncio.Future[JobResult | None]] = {}
        self._numbers = count()
        self._end_result: JobResult | None = None  # Once it is gone, that of the job at fault.
        self._process: subprocess.Popen[bytes] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self.loading = asyncio.create_task(self._load(make_host, environment))

    @property
    def is_gone(self) -> bool:
        return self._end_result is not None

    def reserve(self, session: int) -> None:
        self.sessions, self._served, self.is_reserved = {session}, set(), True

    async def ask(
        self, session: int, method: str, arguments: tuple[Any, ...], limit: TimeLimit
    ) -> JobResult:
        self._served.add(session)
        answer, sent = None, time.monotonic()
        if not self.is_gone:
            job = WorkerJob(next(self._numbers), session, method, arguments, sent)
            answer = await self._run(job, limit)
        elapsed, is_shared = time.monotonic() - sent, len(self._served) > 1
        if answer is None:
            self._lose(JobResult(is_late=True))
            if is_shared:
                raise Disturbed
            assert self._end_result
            return self._end_result._replace(is_worker_lost=True, seconds=elapsed)
        self.is_retired |= answer.is_left_running
        was_held_up = answer.is_late and answer.stalled > _FAIR_STALL * elapsed
        if was_held_up and is_shared and not (limit.stop and limit.stop.done()):
            raise Disturbed
        return answer._replace(seconds=elapsed)

    def leave(self, session: int) -> None:
        self.sessions.discard(session)
        self.is_reserved = False
        self._send(Leave(session))
        if self.is_retired and not self.sessions:
            self.end()

    def end(self) -> None:
        self.loading.cancel()
        self._lose(JobResult(error="its process was ended"))

    async def _run(self, job: WorkerJob, limit: TimeLimit) -> JobResult | None:
        """Returns None if the worker is gone, or does not respond."""
        self._send(job)
        pending = self._pending[job.number] = asyncio.get_running_loop().create_future()
        ends: list[asyncio.Future[Any]] = [pending, limit.stop] if limit.stop else [pending]
        while not any(end.done() for end in ends):
            if (left := job.sent + limit.seconds + limit.uncounted() - time.monotonic()) <= 0:
                break
            await asyncio.wait(ends, timeout=left, return_when=asyncio.FIRST_COMPLETED)
        if not pending.done() and limit.can_cancel:
            self._send(Expire(job.number))
            await asyncio.wait([pending], timeout=_GRACE_SECONDS)
        return pending.result() if pending.done() else None

    async def _load(
        self, make_host: Callable[[], Any], environment: Mapping[str, str]
    ) -> str | None:
        """Returns the cause, if the worker cannot be used."""
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                reader, self._writer = await asyncio.open_unix_connection(sock=ours)
                self._process = _start_supervisor(theirs.fileno(), environment)
            self._send(make_host)
            problem = await asyncio.wait_for(receive(reader), START_SECONDS)
        except TimeoutError:
            problem = f"it did not load within {START_SECONDS} s"
        except (EOFError, OSError) as error:
            problem = self._describe_end() if self._process else str(error)
        if problem:
            self._lose(JobResult(error=problem))
        else:
            self._reading = asyncio.create_task(self._read(reader))
        return problem

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(EOFError, OSError):
            while True:
                answer = await receive(reader)
                if self.is_gone:
                    return
                self._pending.pop(answer.job).set_result(answer)
        self._lose(JobResult(error=self._describe_end()))

    def _describe_end(self) -> str:
        assert self._process
        return f"its process ended with status {_kill(self._process)}"

    def _lose(self, result: JobResult) -> None:
        if self.is_gone:
            return
        self._end_result, self.is_retired = result, True
        if self._process:
            _kill(self._process)
        if self._writer:
            self._writer.close()
        for pending in self._pending.values():
            pending.set_result(None)

    def _send(self, message: object) -> None:
        if self._writer:
            send(self._writer, message)
