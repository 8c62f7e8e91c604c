"""Processes for users' code. One ends, with all that it started, when its parent does."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress

START_SECONDS = 600  # Loading users' code may import torch, or a model.


class Child:
    """Runs a module, whose `run_as_child` gets the number of the channel to this process."""

    def __init__(self, module: str, channel: int, environment: Mapping[str, str]) -> None:
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", module, str(channel)],
                stdin=subprocess.PIPE,
                pass_fds=[channel],
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise ChildProcessError(f"no process started ({error.strerror})") from None

    def kill(self) -> int:
        """Returns the exit status, which is the process's own if it had ended already."""
        if self._process.returncode is None:  # Once it is reaped, its id may be another's.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()


def run_as_child(serve: Callable[[int], None]) -> None:
    channel = int(sys.argv[1])
    # The watcher is a process, since a thread would never run beside a long call in C.
    if os.fork() == 0:
        os.close(channel)
        os.read(0, 1)  # The parent never writes, so this returns when it is gone.
    else:
        with suppress(EOFError, ConnectionError):  # The run is over.
            serve(channel)
    os.killpg(0, signal.SIGKILL)
