"""Carries a finished environment from its worker to the reward functions that ask for it."""

import pickle
from contextlib import suppress
from typing import Any

import cloudpickle

from megatron_rl.util.user_code import load_named

_MOST_BYTES = 2**20  # For one attribute. More is probably a corpus that all episodes share.


class _Bounded:
    """A file that refuses to grow past the limit, so that a large value is given up early."""

    def __init__(self) -> None:
        self.content = bytearray()

    def write(self, data: bytes) -> None:
        if len(self.content) + memoryview(data).nbytes > _MOST_BYTES:
            raise OverflowError
        self.content += data


def saved_state(environment: Any) -> bytes:
    """Leaves out the attributes that cannot travel, such as a lock or a connection."""
    attributes = {}
    for name, value in getattr(environment, "__dict__", {}).items():
        with suppress(Exception):
            cloudpickle.dump(value, file := _Bounded())
            attributes[name] = bytes(file.content)
    return cloudpickle.dumps((type(environment), attributes))


def restored(state: bytes, path: str) -> Any:
    """`path` is --environment, whose file has to be imported before its classes can be found."""
    load_named(path)
    kind, attributes = pickle.loads(state)
    # A copy that is thrown away must not release what the real environment held.
    kind = type(kind.__name__, (kind,), {"__del__": lambda self: None})
    environment: Any = object.__new__(kind)
    for name, content in attributes.items():
        with suppress(Exception):
            vars(environment)[name] = pickle.loads(content)
    return environment
