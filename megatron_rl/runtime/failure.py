"""Ends all ranks when one fails, freezes or dies."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from datetime import timedelta

import torch.distributed as dist

from megatron_rl.errors import RunError, Stopped
from megatron_rl.metrics.performance import phase_listener
from megatron_rl.runtime.report import print_once, report, summarise
from megatron_rl.runtime.signals import SignalListener

POLL_SECONDS = 0.5
# After a broken connection or a SIGTERM, a rank that stays silent for so long is the cause.
_ROLL_CALL_SECONDS = 2.5
_PATIENCE_KEY = "megatron_rl/patience"

_FAILURE_KEY = "megatron_rl/failure"
_CAUSE_KEY = "megatron_rl/cause"
_INFORMED_KEY = "megatron_rl/informed"
_FAILED_KEY = "megatron_rl/failed"
_RESCUE_KEY = "megatron_rl/rescue"
_RESCUE_PROBLEM_KEY = "megatron_rl/rescue_problem"
_LINGER_SECONDS = 3
_LEAST_RESCUE_SECONDS = 600
_SILENT_RESCUE_SECONDS = 20
_PATIENCE_FOR_PEERS_SECONDS = 20
# SIGTERM may mean that a rank has died, or that a healthy job is to save, which must not fail.
_PATIENCE_WHILE_SAVING_SECONDS = 30


class _SilenceTimer:
    """Adds up the time since a sign of life, but not a pause of this process itself."""

    def __init__(self) -> None:
        self._seconds, self._checked = 0.0, time.monotonic()

    def end(self) -> None:
        self._seconds = 0.0

    def measure(self) -> float:
        last, self._checked = self._checked, time.monotonic()
        self._seconds += min(self._checked - last, 2 * POLL_SECONDS)
        return self._seconds


class Heartbeat:
    """Each rank counts up in the job's store, and watches the count of the rank after it.

    A thread does the counting, so it goes on however long the rank's work takes.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._watched = store, rank, (rank + 1) % size
        # The job must have ended by the timeout, before NCCL's watchdog aborts it without a name.
        seconds = timeout.total_seconds()
        self._patience = max(0.7 * seconds, seconds - 15, _ROLL_CALL_SECONDS)
        self._full_patience = self._patience
        self._watched_beats = 0
        self._watched_silence, self._store_silence = _SilenceTimer(), _SilenceTimer()
        self._is_on_rank_0 = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._phase_of_rank_0 = self._phase_of(0)

    def announce(self, phase: str) -> None:
        with suppress(dist.DistError):
            self._store.set(f"megatron_rl/phase/{self._rank}", phase)

    def beat(self) -> str | None:
        """Shows that this rank lives. Returns a message if the watched one does not."""
        with suppress(dist.DistError):  # `check_store` reports a store that is gone.
            self._store.add(f"megatron_rl/beats/{self._rank}", 1)
            beats = self._store.add(f"megatron_rl/beats/{self._watched}", 0)
            asked = float(self._store.compare_set(_PATIENCE_KEY, "", "inf"))
            self._patience = min(self._patience, asked)
            if self._is_on_rank_0:
                self._phase_of_rank_0 = self._phase_of(0)
            self._store_silence.end()
            seconds = self._watched_silence.measure()
            if beats != self._watched_beats:
                self._watched_beats = beats
                self._watched_silence.end()
            elif seconds >= self._patience:
                return self._describe_loss(self._watched, self._phase_of(self._watched), seconds)
        return None

    def check_store(self) -> str | None:
        """Returns a message if `beat` has not reached the store for too long. It never blocks."""
        if (seconds := self._store_silence.measure()) < self._patience:
            return None
        if self._is_on_rank_0:
            return self._describe_loss(0, self._phase_of_rank_0, seconds)
        return f"the node that has torchrun's store has not answered for {seconds:.0f} s"

    def limit_patience(self, seconds: float) -> None:
        """From now on, every rank counts a peer as lost once it has been silent for this long."""
        self._patience = min(self._patience, seconds)
        with suppress(dist.DistError):
            self._store.set(_PATIENCE_KEY, str(self._patience))

    def wait_for_roll_call(self) -> None:
        """If a rank is gone, the job ends before this returns."""
        self.limit_patience(_ROLL_CALL_SECONDS)
        time.sleep(_ROLL_CALL_SECONDS + 4 * POLL_SECONDS)

    def _phase_of(self, rank: int) -> str:
        return self._store.compare_set(f"megatron_rl/phase/{rank}", "", "start-up").decode()

    def _describe_loss(self, rank: int, phase: str, seconds: float) -> str:
        hint = " (--distributed-timeout-minutes)" if self._patience == self._full_patience else ""
        return (
            f"rank {rank} is frozen or dead: it was last in the phase {phase!r}, and has given no "
            f"sign of life for {seconds:.0f} s{hint}"
        )


class FailureWatch:
    """Watches the other ranks from threads, since a rank that waits in a collective cannot.

    One talks to the job's store. The other never does, since the store's host may be the one
    that froze.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._heartbeat = Heartbeat(store, rank, size, timeout)
        self.rescue: Callable[[], None] | None = None  # Collective. It saves the run's work.
        self._rescue_seconds = max(timeout.total_seconds(), _LEAST_RESCUE_SECONDS)
        self._rescuing, self._rescued = threading.Lock(), threading.Event()
        self._stopped = threading.Event()
        self._leaving = threading.Lock()
        self._cleanup = ExitStack()
        self._cleanup.enter_context(phase_listener(self._heartbeat.announce))
        self._signals = self._cleanup.enter_context(closing(SignalListener()))
        self._threads = [
            threading.Thread(target=watch, daemon=True)
            for watch in (self._watch_peers, self._watch_store)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._cleanup.close()
        for thread in self._threads:
            thread.join(_LINGER_SECONDS)

    def all_fail(self) -> bool:
        """Says that this rank has failed, and returns whether all the others soon do too."""
        deadline = time.monotonic() + _PATIENCE_FOR_PEERS_SECONDS
        with suppress(dist.DistError):  # The store's host has then seen that they did, and left.
            failed = self._store.add(_FAILED_KEY, 1)
            while failed < self._size:
                if time.monotonic() > deadline:
                    return False
                time.sleep(POLL_SECONDS / 5)
                failed = self._store.add(_FAILED_KEY, 0)
        return True

    def first_cause(self, event: str, cause: str) -> str:
        """Returns the first cause that any rank reported, since later ones may follow from it."""
        with suppress(dist.DistError):
            return self._store.compare_set(f"{_CAUSE_KEY}/{event}", "", cause).decode()
        return cause

    def save_work(self, error: BaseException) -> bool:
        """Makes every rank run its `rescue`, and returns whether the rescue finished."""
        if self.rescue is None or _is_lost_connection(error):
            return False
        started, is_told = time.monotonic(), False
        with suppress(dist.DistError):
            self._store.set(_RESCUE_KEY, "asked")
            self._start_rescue()
            while not self._rescued.wait(POLL_SECONDS / 5):
                seconds = time.monotonic() - started
                if self._store.check([_RESCUE_PROBLEM_KEY]):
                    error.add_note(self._store.get(_RESCUE_PROBLEM_KEY).decode())
                    break
                if seconds > self._rescue_seconds:
                    break
                if seconds > _SILENT_RESCUE_SECONDS and not is_told:
                    is_told = True  # A kill during the save must not hide the cause.
                    text = f"rank {self._rank} is saving before it ends: {summarise(error)}"
                    print(text, file=sys.stderr, flush=True)
        return self._rescued.is_set()

    def _start_rescue(self) -> None:
        def run(rescue: Callable[[], None]) -> None:
            try:
                rescue()
                self._rescued.set()
            except Exception as problem:
                cause = "a rank is lost" if _is_lost_connection(problem) else str(problem)
                with suppress(dist.DistError):
                    self._store.compare_set(_RESCUE_PROBLEM_KEY, "", cause)

        if self.rescue and self._rescuing.acquire(blocking=False):
            threading.Thread(target=run, args=[self.rescue], daemon=True).start()

    def fail(self, error: Exception) -> None:
        """Does not return: tearing down groups that peers still wait in could hang."""
        if isinstance(error, dist.DistBackendError):  # NCCL's own words may be the better clue.
            print(f"rank {self._rank}: {summarise(error)}", file=sys.stderr, flush=True)
        if _is_lost_connection(error):
            self._heartbeat.wait_for_roll_call()
        self._end_job(error)

    def _end_job(self, error: BaseException) -> None:
        with self._leaving:
            # This error may be only the echo of a peer that has gone.
            self._follow_failed_peer()
            # Printed before peers hear of it, since torchrun ends a node when one rank exits.
            status = report(error)
            with suppress(dist.DistError):
                notice = f"{status} {self._rank} {summarise(error)}"
                self._store.compare_set(_FAILURE_KEY, "", notice)
            self._leave(status)

    def _watch_peers(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            with self._leaving:
                self._follow_failed_peer()
            with suppress(dist.DistError):
                if self.rescue and self._store.check([_RESCUE_KEY]):
                    self._start_rescue()
            if loss := self._heartbeat.beat():
                self._end_job(RunError(loss))

    def _watch_store(self) -> None:
        while not self._stopped.is_set():
            for number in self._signals.wait(POLL_SECONDS):
                threading.Thread(target=self._on_signal, args=[number], daemon=True).start()
            if loss := self._heartbeat.check_store():
                os._exit(report(RunError(loss)))

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGTERM:
            self._heartbeat.limit_patience(_PATIENCE_WHILE_SAVING_SECONDS)
        if number not in self._signals.taken:
            return
        stop = Stopped(number, self._rank)
        if not self.save_work(stop) and number == signal.SIGTERM:
            # torchrun sends it when a rank dies, and the others must first say where that one was.
            self._heartbeat.wait_for_roll_call()
        if not self._stopped.is_set():
            self._end_job(stop)

    def _follow_failed_peer(self) -> None:
        try:
            if not self._store.check([_FAILURE_KEY]):
                return
            status, rank, summary = self._store.get(_FAILURE_KEY).decode().split(" ", 2)
        except dist.DistError:
            return  # The store's host is gone, which the other thread reports.
        if status == "2":
            print_once(summary)
        elif summary.startswith(("error: rank ", "stopped: rank ")):  # It names its rank itself.
            print(f"rank {self._rank} stops, as {summary.partition(': ')[2]}", file=sys.stderr)
        else:
            print(f"rank {self._rank} stops, as rank {rank} failed: {summary}", file=sys.stderr)
        self._leave(int(status))

    def _leave(self, status: int) -> None:
        """Lingers until the others have heard, as this process may be the store's host."""
        self._stopped.set()
        sys.stdout.flush()
        sys.stderr.flush()
        threading.Timer(_LINGER_SECONDS, os._exit, [status]).start()
        with suppress(dist.DistError):
            informed = self._store.add(_INFORMED_KEY, 1)
            while informed < self._size:
                time.sleep(POLL_SECONDS / 5)
                informed = self._store.add(_INFORMED_KEY, 0)
        os._exit(status)


def _is_lost_connection(error: BaseException | None) -> bool:
    """gloo's errors have no class of their own, and torch and Megatron wrap them in others."""
    while error is not None:
        if isinstance(error, dist.DistError) or (
            type(error) is RuntimeError and "gloo" in str(error)
        ):
            return True
        error = error.__cause__ or error.__context__
    return False
