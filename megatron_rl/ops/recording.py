"""Lets a CPU's tape record the kernels that torch does not dispatch."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch.utils._python_dispatch import _disable_current_modes

# The list that a tape is recording into, if one is.
recorded_calls: ContextVar[list[Callable[[], Any]] | None] = ContextVar("calls", default=None)


def run_as_one_call(call: Callable[[], Any]) -> None:
    """Runs a call that writes its results in place. A tape repeats it without looking inside."""
    calls = recorded_calls.get()
    if calls is None:
        call()
        return
    calls.append(call)
    token = recorded_calls.set(None)
    try:
        with _disable_current_modes():
            call()
    finally:
        recorded_calls.reset(token)
