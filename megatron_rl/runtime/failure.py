"""Ends all ranks when one fails."""

import os
import sys
import threading
import time
from contextlib import suppress

import torch.distributed as dist

from megatron_rl.runtime.report import print_once, report, summarise

_FAILURE_KEY = "megatron_rl/failure"
_INFORMED_KEY = "megatron_rl/informed"
_POLL_SECONDS = 0.5
_LINGER_SECONDS = 3


class FailureWatch:
    """A rank that waits in a collective cannot see a peer's exception, so a thread looks for it."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._size = size
        self._store = store
        self._rank = rank
        self._stopped = threading.Event()
        self._leaving = threading.Lock()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def fail(self, error: Exception) -> None:
        """Does not return: tearing down groups that peers still wait in could hang."""
        with self._leaving:
            # This error may be only the echo of a peer that has gone.
            self._follow_failed_peer()
            # Printed before peers hear of it, since torchrun ends a node when one rank exits.
            status = report(error)
            with suppress(dist.DistError):
                notice = f"{status} {self._rank} {summarise(error)}"
                self._store.compare_set(_FAILURE_KEY, "", notice)
            self._leave(status)

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            with self._leaving:
                self._follow_failed_peer()

    def _follow_failed_peer(self) -> None:
        try:
            if not self._store.check([_FAILURE_KEY]):
                return
            status, rank, summary = self._store.get(_FAILURE_KEY).decode().split(" ", 2)
        except dist.DistError:
            return  # The store's host is gone, which the next collective reports.
        if status == "2":
            print_once(summary)
        else:
            print(f"rank {self._rank} stops, as rank {rank} failed: {summary}", file=sys.stderr)
        self._leave(int(status))

    def _leave(self, status: int) -> None:
        """Lingers until the others have heard, as this process may be the store's host."""
        sys.stdout.flush()
        sys.stderr.flush()
        deadline = time.monotonic() + _LINGER_SECONDS
        with suppress(dist.DistError):
            informed = self._store.add(_INFORMED_KEY, 1)
            while informed < self._size and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 5)
                informed = self._store.add(_INFORMED_KEY, 0)
        os._exit(status)
