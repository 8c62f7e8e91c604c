"""Limits a call of the user's code that runs in the rank itself, where no worker can be killed."""

import faulthandler
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any

from megatron_rl.errors import RunError

_STDERR = 2


@dataclass(frozen=True)
class _Limit:
    seconds: float
    rank: int
    abort: Callable[[Exception], None]


class _Overdue(BaseException):
    """It passes a loop of retries that catches `Exception`."""


_limits: list[_Limit] = []


@contextmanager
def hangs_limited(seconds: float, rank: int, abort: Callable[[Exception], None]) -> Iterator[None]:
    """`abort` must end the process. Another thread calls it if a call cannot be interrupted."""
    _limits.append(_Limit(seconds, rank, abort))
    try:
        yield
    finally:
        _limits.pop()


def call_with_limit(flag: str, call: Callable[[], Any]) -> Any:
    """Tries an exception in the call, then `abort`, and last faulthandler, which needs no GIL."""
    if not _limits:
        return call()
    limit, thread, own = _limits[-1], threading.get_ident(), sys._getframe()
    seconds = max(0.7 * limit.seconds, limit.seconds - 15)

    def failure(frame: FrameType | None) -> RunError:
        frames = takewhile(lambda entry: entry[0] is not own, traceback.walk_stack(frame))
        stack = "".join(reversed(traceback.StackSummary.extract(frames).format()[:-1]))
        return RunError(
            f"rank {limit.rank} hangs in {flag}, which has not returned for {seconds:.0f} s "
            f"(--distributed-timeout-minutes). It is at:\n{stack.rstrip()}"
        )

    def interrupt(_: int, frame: FrameType | None) -> None:
        raise _Overdue(failure(frame))

    def abort() -> None:
        faulthandler.cancel_dump_traceback_later()
        limit.abort(failure(sys._current_frames()[thread]))

    with ExitStack() as undo:
        timer = threading.Timer((seconds + limit.seconds) / 2, abort)
        timer.start()
        undo.callback(timer.cancel)
        faulthandler.dump_traceback_later(limit.seconds, file=_STDERR, exit=True)
        undo.callback(faulthandler.cancel_dump_traceback_later)
        is_free = signal.getsignal(signal.SIGALRM) is signal.SIG_DFL
        if is_free and threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt))
            undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            return call()
        except _Overdue as overdue:
            raise overdue.args[0] from None
