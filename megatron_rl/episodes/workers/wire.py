"""What a rank and a worker say to each other."""

import asyncio
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle

from megatron_rl.rows.messages import tool_names


@dataclass(frozen=True)
class UserCode:
    """Each is the object itself, or a path that names it."""

    tools: Sequence[Any] = ()
    environment: Any = None
    agent: Any = None


@dataclass(frozen=True)
class Toolkit:
    """What a worker found in the user's code."""

    schemas: list[dict[str, Any]] = field(default_factory=list)
    # The tools that are the environment's methods, and whether each one is async.
    methods: Mapping[str, bool] = field(default_factory=dict)
    name: str | None = None  # Of the environment or the agent.
    gives_reward: bool = False  # Whether that may give one.

    @property
    def tool_names(self) -> list[str]:
        return tool_names(self.schemas)


class Job(NamedTuple):
    """Asks for a method of the worker's `Host`, on behalf of one seat."""

    number: int
    seat: int
    method: str
    arguments: tuple[Any, ...]
    sent: float  # On the monotonic clock, which processes share.


class Expire(NamedTuple):
    job: int


class Leave(NamedTuple):
    seat: int


class Answer(NamedTuple):
    job: int = 0
    value: Any = None
    error: str | None = None
    place: str = ""  # Where the user's code raised it. The model is not shown that.
    is_late: bool = False
    is_left_running: bool = False  # A thread cannot be stopped.
    stalled: float = 0.0  # The seconds for which something held the whole worker up.
    seconds: float = 0.0


def send(writer: asyncio.StreamWriter, message: object) -> None:
    content = cloudpickle.dumps(message)
    if not writer.is_closing():
        writer.write(len(content).to_bytes(8, "little") + content)


async def receive(reader: asyncio.StreamReader) -> Any:
    """Raises EOFError once the other side has gone."""
    length = int.from_bytes(await reader.readexactly(8), "little")
    return pickle.loads(await reader.readexactly(length))
