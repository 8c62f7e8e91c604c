"""Records how a run ended, and tells the user what is left to resume from."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron_rl.checkpoint.store import Store
from megatron_rl.errors import DivergedError, InputError, Stopped
from megatron_rl.metrics.files import STATUS_FILE, STATUS_VERSION, State
from megatron_rl.run.saver import SaveError
from megatron_rl.runtime.report import failure_listener, summarise
from megatron_rl.util.files import atomic_write


class Status:
    """It writes nothing before `start`, so a refused run leaves the last run's status alone."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._steps = 0
        self._step: Callable[[], int] | None = None
        self._resumed: Path | None = None
        self._saves = False

    def start(
        self, step: Callable[[], int], steps: int, resumed: Path | None, *, saves: bool
    ) -> None:
        """Every rank calls it, since whichever rank reports a failure also records it."""
        self._step, self._steps, self._resumed, self._saves = step, steps, resumed, saves

    def write(self, state: State, message: str = "") -> None:
        if not (self._store and self._step):
            return
        progress = {"step": self._step(), "steps": self._steps}
        content = {"version": STATUS_VERSION, "state": state, **progress, "message": message}
        with suppress(OSError), atomic_write(self._store.root / STATUS_FILE) as file:
            file.write(json.dumps(content).encode() + b"\n")

    def close(self) -> None:
        self._step = None

    @contextmanager
    def recording_failures(self) -> Iterator[None]:
        """With several ranks, a failure is reported, and ends the process, without being raised."""
        try:
            with failure_listener(self._record):
                yield
        except BaseException as error:
            self._record(error)
            raise

    def _record(self, error: BaseException) -> None:
        with suppress(OSError, InputError):
            if not isinstance(error, SaveError) and (left := self._what_is_left()):
                error.add_note(left)
        state: State = "diverged" if isinstance(error, DivergedError) else "failed"
        is_signal = isinstance(error, Stopped | KeyboardInterrupt)
        self.write("stopped" if is_signal else state, summarise(error))
        self.close()

    def _what_is_left(self) -> str:
        if not (self._store and self._saves and self._step and (step := self._step())):
            return ""
        latest = self._store.latest() or self._resumed
        if latest and latest.name == self._store.folder(step).name:
            return f"step {step} is saved"
        left = f"the latest checkpoint is {latest}" if latest else "there is no checkpoint"
        return f"step {step} could not be saved, and {left}"
