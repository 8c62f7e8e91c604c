"""Prints a failure."""

import errno
import fcntl
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from megatron_rl.errors import InputError, RunError
from megatron_rl.util.text import printable_lines

# The machine's storage fails in these ways, and no fault of the program's causes them.
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


def report(error: Exception) -> int:
    """Prints the error, and returns the exit status that goes with it."""
    if _is_expected(error):
        print_once(summarise(error))
    else:
        trace = "".join(traceback.format_exception(error))
        print(printable_lines(trace), end="", file=sys.stderr, flush=True)
    return 2 if isinstance(error, InputError) else 1


def summarise(error: Exception) -> str:
    if isinstance(error, OSError) and _is_expected(error):
        return printable_lines(f"error: {error.strerror}: {error.filename or 'a file of this run'}")
    kind = "error" if _is_expected(error) else type(error).__name__
    return printable_lines(f"{kind}: {error}")


def _is_expected(error: Exception) -> bool:
    is_storage = isinstance(error, OSError) and error.errno in _STORAGE_ERRORS
    return is_storage or isinstance(error, InputError | RunError)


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
