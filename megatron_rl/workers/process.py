"""A worker's process. It ends when its rank does, and so does all that it started.

The rank starts a supervisor, which forks the worker. That has to be a process, since a thread would
never run beside a long call in C.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36
_LOWEST_SIGNAL_STATUS = 256 - 64  # The supervisor exits with 256 less the worker's fatal signal.
# A scheduler sends these to every process of a job, whose ranks may then finish their step.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Process:
    """Runs a module, whose `supervise` gets the number of the channel to this process."""

    def __init__(self, module: str, channel: int, environment: Mapping[str, str]) -> None:
        try:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-u", "-m", module, str(channel)],
                bufsize=0,
                stdin=subprocess.PIPE,
                pass_fds=[channel],
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise ChildProcessError(f"no process started ({error.strerror})") from None

    def kill(self) -> int:
        """Returns the worker's exit status, which is its own if it had ended already."""
        if self._supervisor.returncode is None:
            self._supervisor.communicate(b"x")
        status = self._supervisor.returncode
        return status - 256 if status >= _LOWEST_SIGNAL_STATUS else status


def supervise(serve: Callable[[int], None]) -> NoReturn:
    channel = int(sys.argv[1])
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # A program that we start would inherit SIG_IGN.
    if sys.platform == "linux":  # A descendant whose parent ends then becomes our child.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if (worker := os.fork()) == 0:
        _work(serve, channel)
    os.close(channel)
    threading.Thread(target=_kill_when_told, args=[worker], daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)
    _kill_descendants()
    os._exit(os.waitstatus_to_exitcode(ended[1]) % 256)


def _work(serve: Callable[[int], None], channel: int) -> NoReturn:
    os.setpgid(0, 0)  # Code that signals its own group must not reach the supervisor.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _let_sigterm_end_forks()
    status = 1
    try:
        with suppress(EOFError, ConnectionError):  # The run is over.
            serve(channel)
        status = 0
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(status)  # A thread that the user's code left behind would hold up a plain exit.


def _let_sigterm_end_forks() -> None:
    """multiprocessing stops its children so, perhaps before they have run a line."""
    mask = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
    unmask = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
    os.register_at_fork(before=mask, after_in_parent=unmask, after_in_child=unmask)


def _kill_when_told(worker: int) -> None:
    os.read(0, 1)  # This also returns when the rank is gone.
    with suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)


def _kill_descendants() -> None:
    """Goes on until none is left, since one may fork while the others are killed."""
    with suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)  # Most workers leave none, and need not pay for the import.
        import psutil

        while True:
            killed = 0
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
                    killed += process.ppid() == os.getpid()
            if not killed:
                return
            for _ in range(killed):
                os.wait()
