"""Runs a user's reward function in processes that can be killed."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from queue import LifoQueue
from typing import Any

from megatron_rl.config import RewardConfig
from megatron_rl.errors import InputError
from megatron_rl.rewards.dialects import BATCHED
from megatron_rl.samples import Sample

Outcome = float | str | None  # A reward, the text of a failure, or an abstention.

_START_SECONDS = 600  # Loading may import torch, or a model.


class WorkerPool:
    """Loads the function at once, so that a wrong path is refused before the model loads."""

    def __init__(
        self, path: str, dialect: str | None, config: RewardConfig, settings: Mapping[str, Any]
    ) -> None:
        self._start = (path, dialect, dict(settings))
        self._config = config
        first = _Worker(self._start)
        self.dialect, self.columns = first.description
        # The last in goes out first, so further workers start only when calls overlap.
        self._idle: LifoQueue[_Worker | None] = LifoQueue()
        for worker in [*[None] * (config.rm_workers - 1), first]:
            self._idle.put(worker)

    def __call__(self, groups: Sequence[Sequence[Sample]]) -> list[Outcome]:
        """A batched function gets a group a call, so that a failure costs no more than that."""
        calls = groups if self.dialect in BATCHED else [[s] for group in groups for s in group]
        with ThreadPoolExecutor(self._config.rm_workers) as threads:
            return [outcome for outcomes in threads.map(self._call, calls) for outcome in outcomes]

    def _call(self, samples: Sequence[Sample]) -> list[Outcome]:
        worker = self._idle.get()
        try:
            worker = worker or _Worker(self._start)
            return worker.ask(samples, self._config.rm_timeout)
        except ChildProcessError as failure:
            worker = None
            return [str(failure)] * len(samples)
        finally:
            self._idle.put(worker)


class _Worker:
    """It ends, with all that it started, when this process closes its standard input or dies."""

    def __init__(self, start: tuple[str, str | None, dict[str, Any]]) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-m",
                    "megatron_rl.rewards.worker_main",
                    str(theirs.fileno()),
                ],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            self.description = self.ask(start, _START_SECONDS)
        except ChildProcessError as failure:
            self.description = str(failure)
        if isinstance(self.description, str):
            raise InputError(f"cannot load the reward {start[0]}: {self.description}")

    def ask(self, request: Any, seconds: float) -> Any:
        try:
            self._pipe.send(request)
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            self._kill()
            cause = f"was stopped after {seconds:g} s (--rm-timeout)"
        except (EOFError, OSError):
            cause = f"ended its process, with status {self._kill()}"
        raise ChildProcessError(cause)

    def _kill(self) -> int:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()
