"""Saves the last finished step when a signal or a failure ends a run.

What a checkpoint holds stays as it is from the end of one step until the next step's first
optimizer update. In that time it can be saved whatever the main thread is doing, even if that hangs
or waits for a rank that has failed. The main thread holds a lock for the rest of the time.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn, Protocol

from megatron_rl.errors import Stopped
from megatron_rl.runtime.device import current_device, on_a_new_stream
from megatron_rl.runtime.job import ALONE, Job
from megatron_rl.runtime.report import report
from megatron_rl.runtime.signals import ENDING_SIGNALS, handling, unhandled

_VOTE_SECONDS = 0.05
_PATIENCE_SECONDS = 10  # A rank that has failed waits so long for the others to end their step.


class Progress(Protocol):
    @property
    def finished_step(self) -> int: ...

    def save_finished_step(self) -> None:
        """Collective, over groups that the main thread is not using."""

    def wait_for_save(self) -> None:
        """Waits for a background save to finish."""


class Rescue:
    def __init__(self, job: Job = ALONE, *, saves: bool = False) -> None:
        """Collective."""
        self._watch, self._saves = job.watch, saves
        self._ranks = (job.apart() if saves else ALONE).everyone
        self._device = current_device()  # Another thread starts on the first GPU.
        self._progress: Progress | None = None
        self._lock = threading.Lock()
        self._is_held = False
        self._failed_at: float | None = None
        self._stop: Stopped | None = None

    def hold(self) -> None:
        """Call it before changing what a checkpoint holds. After a rescue, it never returns."""
        if not self._is_held:
            self._is_held = True
            self._lock.acquire()

    def release(self) -> None:
        """Call it once the step has finished, so that the state can be saved again."""
        self._lock.release()
        self._is_held = False

    def raise_if_stopped(self) -> None:
        if self._stop:
            raise self._stop

    @contextmanager
    def guarding(self, progress: Progress) -> Iterator[None]:
        """Collective. An exception inside, or a signal, saves the progress and ends the run."""
        self._progress = progress
        if self._watch and self._saves:
            self._watch.rescue = self._save_if_possible
        # With several ranks the watch has the signals, since the main thread may be waiting.
        with handling([] if self._watch else unhandled(ENDING_SIGNALS), self._on_signal):
            try:
                yield
            except BaseException as error:
                self._after(error)
                raise

    def abort(self, error: Exception) -> NoReturn:
        """Ends the run from another thread, as the main one is stuck."""
        self._after(error)
        if self._watch:
            self._watch.fail(error)
        os._exit(report(error))

    def _on_signal(self, number: int) -> None:
        if self._stop and number == signal.SIGINT:
            if not self._saves:
                raise Stopped(number)
            with suppress(OSError):  # People press it twice when nothing seems to happen.
                os.write(2, b"\nsaving the finished steps first; Ctrl-\\ quits without them\n")
        is_first, self._stop = self._stop is None, self._stop or Stopped(number)
        if is_first and self._failed_at is None and not (self._is_held and self._saves):
            raise self._stop

    def _after(self, error: BaseException) -> None:
        self._failed_at = time.monotonic()
        if self._watch:
            self._watch.save_work(error)
        elif self._saves:
            try:
                self._save_if_possible()
            except Exception as problem:
                error.add_note(str(problem))

    def _save_if_possible(self) -> None:
        """Collective. Waits until every rank holds the state of the same finished step."""
        progress = self._progress
        assert progress
        while True:
            is_whole = self._lock.acquire(blocking=False)
            step = progress.finished_step if is_whole else None
            steps, refusals = zip(*self._ranks.gather((step, self._gives_up())), strict=True)
            if is_whole and set(steps) == {step}:
                with on_a_new_stream(self._device):  # The main one may wait for a failed rank.
                    return progress.save_finished_step()
            if is_whole:
                self._lock.release()
            if any(refusals):
                return progress.wait_for_save()
            time.sleep(_VOTE_SECONDS)

    def _gives_up(self) -> bool:
        """A failed rank finishes no further step, so its peers may never finish theirs."""
        if self._failed_at is None:
            return False
        return self._is_held or time.monotonic() - self._failed_at > _PATIENCE_SECONDS
