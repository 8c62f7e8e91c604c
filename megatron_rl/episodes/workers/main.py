"""The process in which many episodes' tools, environments or agents run side by side."""

import asyncio
import signal
import socket
import time
from concurrent.futures import Future
from typing import Any

from megatron_rl.episodes.workers.host import Host, thread_calls
from megatron_rl.episodes.workers.wire import Answer, Expire, Job, Leave, receive, send
from megatron_rl.util.child import run_as_child
from megatron_rl.util.stalls import Stalls
from megatron_rl.util.user_code import describe_error, place_of


class _Jobs:
    def __init__(self, host: Host, writer: asyncio.StreamWriter) -> None:
        self._host, self._writer = host, writer
        self._running: dict[int, asyncio.Task[None]] = {}
        self._expired: set[int] = set()
        self._stalls = Stalls()
        self._watcher = asyncio.create_task(self._stalls.watch())

    def handle(self, message: Job | Expire | Leave) -> None:
        if isinstance(message, Job):
            self._running[message.number] = asyncio.create_task(self._run(message))
        elif isinstance(message, Leave):
            self._host.leave(message.seat)
        elif task := self._running.get(message.job):
            self._expired.add(message.job)
            # A task that is cancelled before its first step would never answer.
            asyncio.get_running_loop().call_soon(task.cancel)

    async def _run(self, job: Job) -> None:
        unread, stalled = time.monotonic() - job.sent, self._stalls.seconds
        calls: list[Future[Any]] = []
        thread_calls.set(calls)
        try:
            answer = Answer(value=await getattr(self._host, job.method)(job.seat, *job.arguments))
        except BaseException as error:
            answer = Answer(error=f"{type(error).__name__}: {error}", place=place_of(error))
        if job.number in self._expired:
            self._expired.remove(job.number)
            answer = Answer(is_late=True, is_left_running=not all(call.done() for call in calls))
        del self._running[job.number]
        if not self._running:
            signal.alarm(0)  # One that the user's code left set would fall on a later episode.
        stalled = unread + self._stalls.seconds - stalled
        send(self._writer, answer._replace(job=job.number, stalled=stalled))


def serve(channel: int) -> None:
    """Answers with why the user's code does not load, or with None, and then serves jobs."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    connection = asyncio.open_unix_connection(sock=socket.socket(fileno=channel))
    reader, writer = loop.run_until_complete(connection)
    try:
        # No loop is running here, since a module may start one of its own as it is imported.
        host = Host(loop.run_until_complete(receive(reader)))
    except BaseException as error:
        send(writer, describe_error(error))
        return
    send(writer, None)

    async def take_jobs() -> None:
        jobs = _Jobs(host, writer)
        while True:
            jobs.handle(await receive(reader))

    loop.run_until_complete(take_jobs())


if __name__ == "__main__":
    run_as_child(serve)
