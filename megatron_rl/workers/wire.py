"""What a rank and a worker say to each other."""

import asyncio
import pickle
from typing import Any, Literal, NamedTuple

import cloudpickle

from megatron_rl.util.text import excerpt


class WorkerJob(NamedTuple):
    """Asks for a method of the worker's host, on behalf of one session."""

    number: int
    session: int
    method: str
    arguments: tuple[Any, ...]
    sent: float  # On the monotonic clock, which processes share.


class Expire(NamedTuple):
    job: int


class Leave(NamedTuple):
    session: int


class JobResult(NamedTuple):
    job: int = 0
    value: Any = None
    error: str | None = None
    place: str = ""  # Where the user's code raised it. The model is not shown that.
    is_unscorable: bool = False  # The error is an `Unscorable`.
    is_late: bool = False
    is_left_running: bool = False  # A thread cannot be stopped.
    is_worker_lost: bool = False
    stalled: float = 0.0  # The seconds for which something held the whole worker up.
    seconds: float = 0.0

    @property
    def cause(self) -> str:
        """The error as one line for the user, with its place."""
        return excerpt(self.error, 300) + self.place

    @property
    def fault(self) -> Literal["error", "unscorable"]:
        return "unscorable" if self.is_unscorable else "error"


def send(writer: asyncio.StreamWriter, message: object) -> None:
    content = cloudpickle.dumps(message)
    if not writer.is_closing():
        writer.write(len(content).to_bytes(8, "little") + content)


async def receive(reader: asyncio.StreamReader) -> Any:
    """Raises EOFError once the other side has gone."""
    length = int.from_bytes(await reader.readexactly(8), "little")
    return pickle.loads(await reader.readexactly(length))
