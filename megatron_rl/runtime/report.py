"""Prints a failure."""

import fcntl
import os
import sys
import traceback
from pathlib import Path

from megatron_rl.errors import InputError, RunError
from megatron_rl.text import printable_lines


def report(error: Exception) -> int:
    """Prints the error, and returns the exit status that goes with it."""
    if isinstance(error, InputError | RunError):
        print_once(summarise(error))
    else:
        trace = "".join(traceback.format_exception(error))
        print(printable_lines(trace), end="", file=sys.stderr, flush=True)
    return 2 if isinstance(error, InputError) else 1


def summarise(error: Exception) -> str:
    kind = "error" if isinstance(error, InputError | RunError) else type(error).__name__
    return printable_lines(f"{kind}: {error}")


def print_once(message: str) -> None:
    """Of a node's ranks, the first to get here prints, and the others wait until it has."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    attempt = Path(error_file).parent.parent  # torchrun makes one for each start of a node.
    if not (attempt.name.startswith("attempt_") and attempt.is_dir()):
        print(message, file=sys.stderr, flush=True)
        return
    with (attempt / "megatron_rl_error.txt").open("a+", encoding="utf-8") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        if record.seek(0, os.SEEK_END) == 0:
            print(message, file=sys.stderr, flush=True)
            record.write(message)
