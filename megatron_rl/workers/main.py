"""The process in which jobs call the user's code, side by side.

The rank starts a supervisor, which forks the worker, and ends it and all that it started when the
rank ends. The supervisor has to be a process, since a thread would never run beside a long call
in C.

The rank first sends a function that makes the *host*, which holds the user's code. A job names one
of the host's async methods. Each takes the session's number first, and so does the host's `leave`.
"""

import asyncio
import ctypes
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from megatron_rl.errors import Unscorable
from megatron_rl.util.text import ends_of
from megatron_rl.util.user_code import describe_error, place_of
from megatron_rl.workers.calls import Result, caught, main_thread_calls, thread_calls
from megatron_rl.workers.wire import Expire, JobResult, Leave, WorkerJob, receive, send

_PR_SET_CHILD_SUBREAPER = 36
# A scheduler sends these to every process of a job, whose ranks may then finish their step.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_BEAT_SECONDS = 0.05
_ERROR_CHARACTERS = 2**15  # From each end of a message, which may quote a whole result.


def supervise() -> NoReturn:
    channel = int(sys.argv[1])
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # A program that we start would inherit SIG_IGN.
    if sys.platform == "linux":  # A descendant whose parent ends then becomes our child.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if (worker := os.fork()) == 0:
        _work(channel)
    os.close(channel)
    threading.Thread(target=_kill_when_told, args=[worker], daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)
    _kill_descendants()
    os._exit(os.waitstatus_to_exitcode(ended[1]) % 256)


def _work(channel: int) -> NoReturn:
    os.setpgid(0, 0)  # Code that signals its own group must not reach the supervisor.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _let_sigterm_end_forks()
    status = 1
    try:
        with suppress(EOFError, ConnectionError):  # The run is over.
            serve(channel)
        status = 0
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(status)  # A thread that the user's code left behind would hold up a plain exit.


def _let_sigterm_end_forks() -> None:
    """multiprocessing stops its children so, perhaps before they have run a line."""
    mask = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
    unmask = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
    os.register_at_fork(before=mask, after_in_parent=unmask, after_in_child=unmask)


def _kill_when_told(worker: int) -> None:
    os.read(0, 1)  # This also returns when the rank is gone.
    with suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)


def _kill_descendants() -> None:
    """Goes on until none is left, since one may fork while the others are killed."""
    with suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)  # Most workers leave none, and need not pay for the import.
        import psutil

        while True:
            killed = 0
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
                    killed += process.ppid() == os.getpid()
            if not killed:
                return
            for _ in range(killed):
                os.wait()


class _Stalls:
    """Adds up the time for which calls held the event loop."""

    def __init__(self) -> None:
        self._earlier, self._due = 0.0, time.monotonic()
        self._watcher = asyncio.create_task(self._watch())

    @property
    def seconds(self) -> float:
        return self._earlier + max(0.0, time.monotonic() - self._due)

    async def _watch(self) -> None:
        while True:
            self._earlier, self._due = self.seconds, time.monotonic() + _BEAT_SECONDS
            await asyncio.sleep(_BEAT_SECONDS)


class _Jobs:
    def __init__(self, host: Any, writer: asyncio.StreamWriter) -> None:
        self._host, self._writer = host, writer
        self._running: dict[int, asyncio.Task[None]] = {}
        self._expired: set[int] = set()
        self._stalls = _Stalls()

    def handle(self, message: WorkerJob | Expire | Leave) -> None:
        if isinstance(message, WorkerJob):
            self._running[message.number] = asyncio.create_task(self._run(message))
        elif isinstance(message, Leave):
            self._host.leave(message.session)
        elif task := self._running.get(message.job):
            self._expired.add(message.job)
            # A task that is cancelled before its first step would never answer.
            asyncio.get_running_loop().call_soon(task.cancel)

    async def _run(self, job: WorkerJob) -> None:
        unread, stalled = time.monotonic() - job.sent, self._stalls.seconds
        calls: list[Future[Result]] = []
        thread_calls.set(calls)
        try:
            method = getattr(self._host, job.method)
            answer = JobResult(value=await method(job.session, *job.arguments))
        except BaseException as error:
            cause = _unscorable_in(error) or error
            answer = JobResult(
                error=f"{type(cause).__name__}: {ends_of(str(cause), _ERROR_CHARACTERS)}",
                place=place_of(cause),
                is_unscorable=isinstance(cause, Unscorable),
            )
        if job.number in self._expired:
            self._expired.remove(job.number)
            answer = answer if answer.is_unscorable else JobResult(is_late=True)
            answer = answer._replace(is_left_running=not all(call.done() for call in calls))
        del self._running[job.number]
        if not self._running:
            signal.alarm(0)  # One that the user's code left set would fall on a later job.
        stalled = unread + self._stalls.seconds - stalled
        send(self._writer, answer._replace(job=job.number, stalled=stalled))


def _unscorable_in(error: BaseException | None, depth: int = 10) -> Unscorable | None:
    """An SDK or a task group may have wrapped it."""
    if error is None or isinstance(error, Unscorable):
        return error
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
    return next(filter(None, (_unscorable_in(one, depth - 1) for one in inner if depth)), None)


def serve(channel: int) -> None:
    """Answers with why the user's code does not load, or with None, and then serves jobs."""
    # One loop serves all jobs, since a client's session belongs to its loop.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    connection = asyncio.open_unix_connection(sock=socket.socket(fileno=channel))
    reader, writer = loop.run_until_complete(connection)
    try:
        # No loop is running here, since a module may start one of its own as it is imported.
        host = loop.run_until_complete(receive(reader))()
    except BaseException as error:
        send(writer, describe_error(error))
        return
    send(writer, None)

    async def take_jobs() -> None:
        jobs = _Jobs(host, writer)
        while True:
            jobs.handle(await receive(reader))

    taking = loop.create_task(take_jobs())
    while not taking.done():
        waiting = loop.create_task(main_thread_calls.get())
        loop.run_until_complete(asyncio.wait([taking, waiting], return_when="FIRST_COMPLETED"))
        if waiting.done():
            call, result = waiting.result()
            if not result.cancelled():
                result.set_result(caught(call))
            asyncio.set_event_loop(loop)  # asyncio.run() unsets it.
    taking.result()


if __name__ == "__main__":
    supervise()
