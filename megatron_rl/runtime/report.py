"""Prints a failure."""

import errno
import fcntl
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron_rl.errors import InputError, RunError, Stopped
from megatron_rl.util.text import printable_lines

# The machine's storage fails in these ways, and no fault of the program's causes them.
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)
_listeners: list[Callable[[BaseException], None]] = []


@contextmanager
def failure_listener(listener: Callable[[BaseException], None]) -> Iterator[None]:
    """Calls the listener with each error before it is printed, so that it can add a note."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def report(error: BaseException) -> int:
    """Prints the error, and returns the exit status that goes with it."""
    for listener in list(_listeners):
        listener(error)
    if _is_expected(error):
        print_once(summarise(error))
    else:
        trace = "".join(traceback.format_exception(error))
        print(printable_lines(trace), end="", file=sys.stderr, flush=True)
    if isinstance(error, Stopped):
        return 128 + error.number
    return 2 if isinstance(error, InputError) else 1


def summarise(error: BaseException) -> str:
    kind, cause = "error" if _is_expected(error) else type(error).__name__, str(error)
    if isinstance(error, Stopped):
        kind = "stopped"
    elif isinstance(error, OSError) and _is_expected(error):
        cause = f"{error.strerror}: {error.filename or 'a file of this run'}"
    notes = "".join(f"; {note}" for note in getattr(error, "__notes__", ()))
    if notes and "\n" in cause:
        notes = "\n" + notes.removeprefix("; ")
    return printable_lines(f"{kind}: {cause}{notes}")


def _is_expected(error: BaseException) -> bool:
    is_storage = isinstance(error, OSError) and error.errno in _STORAGE_ERRORS
    return is_storage or isinstance(error, InputError | RunError | Stopped)


def print_once(message: str) -> None:
    """Of a node's ranks, the first to get here prints, and the others wait until it has."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    attempt = Path(error_file).parent.parent  # torchrun makes one for each start of a node.
    is_printed = False
    if attempt.name.startswith("attempt_") and attempt.is_dir():
        # Without room or locks there, every rank prints, which is better than none.
        with suppress(OSError), (attempt / "megatron_rl_error.txt").open("ab") as record:
            fcntl.flock(record, fcntl.LOCK_EX)
            if record.seek(0, os.SEEK_END) == 0:
                print(message, file=sys.stderr, flush=True)
            is_printed = True
            record.write(message.encode())
    if not is_printed:
        print(message, file=sys.stderr, flush=True)
