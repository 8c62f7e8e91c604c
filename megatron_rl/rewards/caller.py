"""Calls a user's reward function in workers, so that a failure costs only the sample at fault."""

import asyncio
import weakref
from collections.abc import Sequence
from functools import partial

from megatron_rl.config import RewardConfig
from megatron_rl.errors import InputError
from megatron_rl.rewards.dialects import RewardCall, RewardHost
from megatron_rl.rewards.functions import RewardSignature, RewardSpec
from megatron_rl.rewards.scores import Score
from megatron_rl.runtime.device import environment_with_own_gpu
from megatron_rl.workers.pool import Session, WorkerPool
from megatron_rl.workers.wire import JobResult
from megatron_rl.workers.worker import Disturbed, LoadError, TimeLimit

Returned = list[Score] | Score  # A single score is the failure of the whole call.


class RewardCaller:
    """Loads the function at once, so that a wrong path is refused before the model loads."""

    def __init__(self, spec: RewardSpec, config: RewardConfig) -> None:
        self._config = config
        self._pool = WorkerPool(
            partial(RewardHost, spec), config.rm_workers, environment_with_own_gpu()
        )
        weakref.finalize(self, self._pool.close)
        try:
            self.description: RewardSignature = self._pool.describe_code()
        except LoadError as failure:
            raise InputError(f"cannot load the reward {spec.path}: {failure}") from None

    def run(self, calls: Sequence[RewardCall]) -> list[Score]:
        """Returns a score for each sample, in order."""
        self._pool.allow_starts()
        try:
            return self._pool.submit(self._score(calls)).result()
        except BaseException:  # Such as Ctrl-C, which must not wait for the calls to end.
            self._pool.close()
            raise

    async def _score(self, calls: Sequence[RewardCall]) -> list[Score]:
        """A group's call that fails is tried on each of its samples, to find those at fault. The
        others are then scored together, since a function may compare them with each other.
        """
        returned = await self._call_all(calls)
        failed = [
            n for n, call in enumerate(calls) if len(call.inputs) > 1 and _has_failed(returned[n])
        ]
        parts = [_part(calls[n], [place]) for n in failed for place in range(len(calls[n].inputs))]
        found = iter(await self._call_all(parts))
        singles = {n: [next(found) for _ in calls[n].inputs] for n in failed}
        sound = {n: [p for p, one in enumerate(singles[n]) if not _has_failed(one)] for n in failed}
        again = [n for n in failed if len(sound[n]) > 1]
        together = await self._call_all([_part(calls[n], sound[n]) for n in again])

        scores = [_each(one, len(call.inputs)) for one, call in zip(returned, calls, strict=True)]
        for n in failed:
            scores[n] = [score for one in singles[n] for score in _each(one, 1)]
        for n, one in zip(again, together, strict=True):
            if not (isinstance(one, Score) and one.fault == "limit"):  # Only their sum is too slow.
                for place, score in zip(sound[n], _each(one, len(sound[n])), strict=True):
                    scores[n][place] = score
        return [score for group in scores for score in group]

    async def _call_all(self, calls: Sequence[RewardCall]) -> list[Returned]:
        """Async calls share workers. Any other, and one that was disturbed, has one to itself."""
        returned: dict[int, Returned] = {}

        async def call_each(places: Sequence[int], at_once: int, is_alone: bool) -> None:
            waiting = iter(places)

            async def take_calls() -> None:
                for place in waiting:
                    if (one := await self._call(calls[place], is_alone)) is not None:
                        returned[place] = one

            await asyncio.gather(*(take_calls() for _ in range(min(at_once, len(places)))))

        places, at_once = range(len(calls)), self._config.rm_workers
        if self.description.is_async:
            await call_each(places, self._config.rm_concurrency, False)
            at_once = min(at_once, self._config.rm_concurrency)
        await call_each([place for place in places if place not in returned], at_once, True)
        return [returned[place] for place in places]

    async def _call(self, call: RewardCall, is_alone: bool) -> Returned | None:
        limit = TimeLimit(self._config.rm_timeout, can_cancel=self.description.is_async)
        try:
            with Session(self._pool, is_alone=is_alone) as session:
                return self._read(await session.ask("score", call, limit=limit))
        except Disturbed:
            return None
        except LoadError as failure:
            return Score(failure=f"could not be loaded again: {failure}")

    def _read(self, answer: JobResult) -> Returned:
        if answer.is_late:
            cause = f"was stopped after {self._config.rm_timeout:g} s (--rm-timeout)"
            return Score(failure=cause, fault="limit")
        if answer.error is None:
            return answer.value
        verb = "failed:" if answer.is_worker_lost else "raised"
        return Score(failure=f"{verb} {answer.cause}", fault=answer.fault)


def _has_failed(returned: Returned) -> bool:
    return isinstance(returned, Score)


def _each(returned: Returned, count: int) -> list[Score]:
    return [returned] * count if isinstance(returned, Score) else returned


def _part(call: RewardCall, places: Sequence[int]) -> RewardCall:
    return RewardCall([call.inputs[place] for place in places], call.progress)
