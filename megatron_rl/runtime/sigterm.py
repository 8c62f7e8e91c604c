"""Lets a thread hear of SIGTERM. Python runs a handler only once the main thread is free."""

import os
import signal
import socket
import threading
from contextlib import ExitStack, suppress


class SigtermListener:
    """Until it is closed, SIGTERM no longer ends the process by itself."""

    def __init__(self) -> None:
        self.has_other_handler = signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        self._reader, self._writer = socket.socketpair()
        self._undo = ExitStack()
        if threading.current_thread() is not threading.main_thread():
            return  # Only the main thread may ask for signals.
        self._writer.setblocking(False)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._writer.fileno()))
        if not self.has_other_handler:
            signal.signal(signal.SIGTERM, lambda *_: None)
            self._undo.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        # A pool that a user's function forks ends its processes with SIGTERM.
        os.register_at_fork(after_in_child=self._undo.close)

    def wait(self, seconds: float) -> bool:
        """Returns whether the signal came. It returns early for that, and on `close`."""
        self._reader.settimeout(seconds)
        with suppress(TimeoutError):
            return signal.SIGTERM in self._reader.recv(64)
        return False

    def close(self) -> None:
        self._undo.close()
        self._writer.close()
