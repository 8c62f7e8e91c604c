"""Runs a user's reward function in processes that can be killed."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from queue import LifoQueue
from typing import Any
from weakref import WeakSet

from megatron_rl.errors import InputError
from megatron_rl.rewards.dialects import Call
from megatron_rl.rewards.functions import Description, RewardSpec
from megatron_rl.rewards.outcomes import Outcome
from megatron_rl.runtime.device import environment_with_own_gpu
from megatron_rl.util.child import START_SECONDS, Child

Numbered = Sequence[tuple[int, Call]]
Answers = dict[int, list[Outcome] | None]  # None is a call that has to run again alone.

_GRACE_SECONDS = 2  # For an async call to be cancelled, before its process is killed.
_FAILED_STARTS = 3  # After so many in a row, the batch's other calls fail without a try.


class WorkerPool:
    """Loads the function at once, so that a wrong path is refused before the model loads."""

    def __init__(self, spec: RewardSpec, *, workers: int, concurrency: int, seconds: float) -> None:
        self._spec, self._size = spec, workers
        self._concurrency, self._seconds = concurrency, seconds
        self._all: WeakSet[_Worker] = WeakSet()
        self._failed_starts: list[str] = []
        self._is_interrupted = False
        try:
            first = self._start()
        except ChildProcessError as failure:
            raise InputError(f"cannot load the reward {spec.path}: {failure}") from None
        self.description: Description = first.description
        # The last in goes out first, so further workers start only when calls overlap.
        self._idle: LifoQueue[_Worker | None] = LifoQueue()
        for worker in [*[None] * (workers - 1), first]:
            self._idle.put(worker)

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        """Returns an outcome for each sample, in order."""
        done: dict[int, list[Outcome]] = {}
        numbered = list(enumerate(calls))
        shares = [([call], 1) for call in numbered]
        if self.description.is_async:
            count = min(self._size, self._concurrency)
            shares = [
                (numbered[n::count], len(range(n, self._concurrency, count))) for n in range(count)
            ]
        self._failed_starts, self._is_interrupted = [], False
        with ThreadPoolExecutor(self._size) as threads:
            try:
                for part in threads.map(lambda share: self._run_share(*share), shares):
                    done |= part
            except BaseException:  # Such as Ctrl-C, which must not wait for the calls to end.
                self._is_interrupted = True
                for worker in list(self._all):
                    worker.kill()
                raise
        return [outcome for place in range(len(calls)) for outcome in done[place]]

    def _run_share(self, calls: Numbered, at_once: int) -> dict[int, list[Outcome]]:
        done: Answers = {}
        left = calls
        while left and (failure := self._try(left, at_once, done)):
            left = [item for item in left if item[0] not in done]
            suspects, left = left[:at_once], left[at_once:]
            # Any call in flight may have stalled or ended the process, so each runs again alone.
            for place, call in suspects:
                is_guilty = len(suspects) == 1
                done[place] = [Outcome(failure=failure)] * len(call.shown) if is_guilty else None
        return {
            place: done[place] or self._run_share([(place, call)], 1)[place]
            for place, call in calls
        }

    def _try(self, calls: Numbered, at_once: int, done: Answers) -> str | None:
        """Adds to `done`. Returns the cause if the worker was lost."""
        worker = self._idle.get()
        try:
            worker = worker or self._restart()
            for place, outcomes in worker.run(calls, at_once, self._seconds):
                done[place] = outcomes
        except ChildProcessError as failure:
            worker = None
            return str(failure)
        finally:
            self._idle.put(worker)
        return None

    def _restart(self) -> "_Worker":
        if self._is_interrupted:
            raise ChildProcessError("was interrupted")
        if len(self._failed_starts) < _FAILED_STARTS:
            try:
                worker, self._failed_starts = self._start(), []
                return worker
            except ChildProcessError as failure:
                self._failed_starts.append(str(failure))
        raise ChildProcessError(f"could not be loaded again: {self._failed_starts[-1]}")

    def _start(self) -> "_Worker":
        worker = _Worker()
        self._all.add(worker)
        worker.load(self._spec)
        return worker


class _Worker:
    description: Description

    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            module = "megatron_rl.rewards.worker_main"
            self._child = Child(module, theirs.fileno(), environment_with_own_gpu())

    def load(self, spec: RewardSpec) -> None:
        self._send(spec)
        answer = self._receive(START_SECONDS, f"did not load within {START_SECONDS} s")
        if isinstance(answer, str):
            self.kill()
            raise ChildProcessError(answer)
        self.description = answer

    def run(
        self, calls: Numbered, at_once: int, seconds: float
    ) -> Iterator[tuple[int, list[Outcome] | None]]:
        """Every call has a time limit, so a longer silence means that the process is stuck."""
        self._send((calls, at_once, seconds))
        patience = seconds + _GRACE_SECONDS * self.description.is_async
        for _ in calls:
            yield self._receive(patience, f"was stopped after {seconds:g} s (--rm-timeout)")

    def kill(self) -> int:
        return self._child.kill()

    def _send(self, message: Any) -> None:
        with suppress(OSError):  # The wait for the answer then finds that the process has gone.
            self._pipe.send(message)

    def _receive(self, seconds: float, if_late: str) -> Any:
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        except (EOFError, OSError):
            raise ChildProcessError(f"ended its process, with status {self.kill()}") from None
        self.kill()
        raise ChildProcessError(if_late)
