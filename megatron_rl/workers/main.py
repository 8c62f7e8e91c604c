"""The process in which jobs call the user's code, side by side.

The rank first sends a function that makes the *host*, which holds that code. A job names one of the
host's async methods. Each takes the session's number first, and so does the host's `leave`.
"""

import asyncio
import signal
import socket
import time
from concurrent.futures import Future
from typing import Any

from megatron_rl.errors import Unscorable
from megatron_rl.util.text import ends_of
from megatron_rl.util.user_code import describe_error, place_of
from megatron_rl.workers.calls import Result, caught, main_thread_calls, thread_calls
from megatron_rl.workers.process import supervise
from megatron_rl.workers.wire import Answer, Expire, Job, Leave, receive, send

_BEAT_SECONDS = 0.05
_ERROR_CHARACTERS = 2**15  # From each end of a message, which may quote a whole result.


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

    def handle(self, message: Job | Expire | Leave) -> None:
        if isinstance(message, Job):
            self._running[message.number] = asyncio.create_task(self._run(message))
        elif isinstance(message, Leave):
            self._host.leave(message.session)
        elif task := self._running.get(message.job):
            self._expired.add(message.job)
            # A task that is cancelled before its first step would never answer.
            asyncio.get_running_loop().call_soon(task.cancel)

    async def _run(self, job: Job) -> None:
        unread, stalled = time.monotonic() - job.sent, self._stalls.seconds
        calls: list[Future[Result]] = []
        thread_calls.set(calls)
        try:
            method = getattr(self._host, job.method)
            answer = Answer(value=await method(job.session, *job.arguments))
        except BaseException as error:
            cause = _unscorable_in(error) or error
            answer = Answer(
                error=f"{type(cause).__name__}: {ends_of(str(cause), _ERROR_CHARACTERS)}",
                place=place_of(cause),
                is_unscorable=isinstance(cause, Unscorable),
            )
        if job.number in self._expired:
            self._expired.remove(job.number)
            answer = answer if answer.is_unscorable else Answer(is_late=True)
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
    supervise(serve)
