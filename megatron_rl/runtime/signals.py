"""Catches the signals that would end a run, and decides when a run stops early."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from megatron_rl.config import SavingConfig

if TYPE_CHECKING:
    from megatron_rl.runtime.ranks import Ranks

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def unhandled(numbers: Iterable[int]) -> list[int]:
    """Returns those that the program neither ignores nor has a handler of its own for."""
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    return [number for number in numbers if signal.getsignal(number) in defaults]


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Puts the earlier handlers back afterwards. Only the main thread can catch signals."""
    with ExitStack() as undo:
        for number in numbers if is_main_thread() else ():
            earlier = signal.signal(number, lambda number, _: handler(number))
            undo.callback(signal.signal, number, earlier or signal.SIG_DFL)
        # A pool that a user's function forks ends its processes with SIGTERM.
        os.register_at_fork(after_in_child=undo.close)
        yield


class SignalListener:
    """Lets a thread hear of a signal. Python runs a handler only once the main thread is free.

    Until it is closed, the signals that it has `taken` no longer end the process by themselves.
    """

    def __init__(self) -> None:
        self.taken = unhandled(ENDING_SIGNALS)
        self._reader, self._writer = socket.socketpair()
        self._undo = ExitStack()
        if is_main_thread():
            self._writer.setblocking(False)
            self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._writer.fileno()))
            self._undo.enter_context(handling(self.taken, lambda _: None))
            os.register_at_fork(after_in_child=self._undo.close)

    def wait(self, seconds: float) -> set[int]:
        """Returns the signals that came. It returns early for one, and on `close`."""
        self._reader.settimeout(seconds)
        with suppress(TimeoutError):
            return set(self._reader.recv(64)).intersection(ENDING_SIGNALS)
        return set()

    def close(self) -> None:
        self._undo.close()
        self._writer.close()


class EarlyExit:
    """Decides when to stop after a whole step. Create it first, since that starts its clock."""

    def __init__(self, config: SavingConfig) -> None:
        self._config = config
        self._started = time.monotonic()
        self._signalled = False
        self.reason: str | None = None

    @property
    def minutes(self) -> float:
        return (time.monotonic() - self._started) / 60

    def catching_sigterm(self) -> AbstractContextManager[None]:
        numbers = [signal.SIGTERM] if self._config.exit_signal_handler else []
        return handling(numbers, self._on_signal)

    def is_due(self, step: int, ranks: "Ranks") -> bool:
        """Collective, since a signal may reach one rank only and clocks differ."""
        config, minutes = self._config, self.minutes
        reasons = {
            "SIGTERM": self._signalled,
            "--exit-interval": config.exit_interval and step % config.exit_interval == 0,
            "--exit-duration-in-mins": minutes >= (config.exit_duration_in_mins or float("inf")),
        }
        found = ranks.concatenate([reason for reason, holds in reasons.items() if holds])
        self.reason = found[0] if found else None
        return bool(found)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True
