"""Joins the job's other ranks, and ends all of them when one fails."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_rl.runtime.ranks import Ranks
from megatron_rl.runtime.report import print_once, report, summarise

_FAILURE_KEY = "megatron_rl/failure"
_INFORMED_KEY = "megatron_rl/informed"
_POLL_SECONDS = 0.5
_LINGER_SECONDS = 3


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def joined(device: torch.device, timeout: timedelta) -> Iterator[Ranks]:
    """All ranks of the job. An exception inside ends every rank, each naming that exception."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    if world_size() == 1:
        dist.init_process_group(
            backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout
        )
        try:
            yield Ranks()
        finally:
            dist.destroy_process_group()
        return

    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun's store outlives a restart, and must not hand this attempt the last one's keys.
    store = dist.PrefixStore(f"attempt_{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    watch = _FailureWatch(store.clone(), rank, size)  # type: ignore[attr-defined]
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        everyone = separate_group(timeout)
        yield everyone
        everyone.barrier()
    except Exception as error:
        watch.fail(error)
    watch.stop()
    dist.destroy_process_group()


def separate_group(timeout: timedelta) -> Ranks:
    """Collective. All ranks, over gloo, which has no order to keep with any other group."""
    return Ranks(dist.new_group(backend="gloo", timeout=timeout) if world_size() > 1 else None)


class _FailureWatch:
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
