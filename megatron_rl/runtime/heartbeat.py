"""Tells a slow rank from one that is frozen or dead."""

import os
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

POLL_SECONDS = 0.5
# After a broken connection or a SIGTERM, a rank that stays silent for so long is the cause.
_ROLL_CALL_SECONDS = 2.5
_PATIENCE_KEY = "megatron_rl/patience"


class _Silence:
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
        self._watched_silence, self._store_silence = _Silence(), _Silence()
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
        """From now on, all ranks take a silence of so long for a loss."""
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
