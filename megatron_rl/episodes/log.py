"""An episode's turns and tool results, which bring it back after a resume or a lost worker."""

from collections.abc import Awaitable, Callable

import numpy as np

from megatron_rl.engine.sequences import Request
from megatron_rl.engine.turns import OpenTurn, SampleLog
from megatron_rl.record import Record
from megatron_rl.util.keys import derive_seed
from megatron_rl.workers.wire import JobResult

_LOGGED = ("value", "error", "place", "is_unscorable", "is_late")


class Diverged(Exception):
    """Given its logged turns again, the user's code asked for another."""


class EpisodeLog:
    """Answers from the log while that lasts, and then adds to it."""

    def __init__(self, saved: SampleLog) -> None:
        self.restarts, self.ended = saved.restarts, saved.ended
        finished = len(saved.turns) - saved.is_mid_turn
        self._turns, self._requests = list(saved.turns[:finished]), list(saved.requests)
        self._results = dict(saved.results)
        self._unfinished = saved.turns[-1] if saved.is_mid_turn else None
        self._open: OpenTurn | None = None
        self._place = 0
        self._is_strict = True

    def saved(self) -> SampleLog:
        """Another thread may call it. An environment's state is a pickle, so it is never saved."""
        if (ended := self.ended) and not (ended.episode and ended.episode.environment):
            return SampleLog(ended=ended)
        turns, under_way = tuple(self._turns), self._open
        unfinished = under_way.sampled if under_way else self._unfinished
        turns += (unfinished,) if unfinished else ()
        requests, results = tuple(self._requests[: len(turns)]), dict(sorted(self._results.items()))
        return SampleLog(turns, bool(unfinished), requests, results, self.restarts)

    def rewind(self) -> None:
        """For an episode that lost its worker. Where it now differs, it samples anew."""
        self._place, self._is_strict = 0, False
        self.restarts += 1

    def clear(self) -> None:
        self.rewind()
        self._drop_rest()

    def check_used_up(self) -> None:
        if self._is_strict and self._place < len(self._requests):
            raise Diverged

    async def generate(
        self, request: Request, before: Record, ask: Callable[[OpenTurn], Awaitable[Record]]
    ) -> Record:
        """`before` is the request's sequence so far."""
        digest = _digest(request, before)
        if not self._is_logged(request, digest):
            self.check_used_up()
            self._drop_rest()
            self._requests.append(digest)
        if self._place == len(self._turns):
            turn = OpenTurn(request, before if len(before.tokens) else None, self._unfinished)
            self._open, self._unfinished = turn, None
            sampled = await ask(turn)
            self._open = None
            self._turns.append(sampled)
        self._place += 1
        return self._turns[self._place - 1]

    async def result(self, call: int, ask: Callable[[], Awaitable[JobResult]]) -> JobResult:
        """Returns that of the latest turn's call with this number, which runs only once."""
        if (key := f"{self._place}.{call}") in self._results:
            return JobResult(**self._results[key])
        answer = await ask()
        self._results[key] = {name: getattr(answer, name) for name in _LOGGED}
        return answer

    def _is_logged(self, request: Request, digest: int) -> bool:
        if self._requests[self._place : self._place + 1] != [digest]:
            return False
        turn = self._turns[self._place] if self._place < len(self._turns) else self._unfinished
        return bool(turn and np.array_equal(turn.prompt, request.tokens))

    def _drop_rest(self) -> None:
        if self._place == len(self._requests):
            return
        del self._turns[self._place :], self._requests[self._place :]
        self._results = {k: v for k, v in self._results.items() if _turn_of(k) <= self._place}
        self._unfinished = None


def _turn_of(key: str) -> int:
    return int(key.partition(".")[0])


def _digest(request: Request, before: Record) -> int:
    turn = request.turn
    assert turn
    texts = (*turn.stop, *(image.digest for image in request.images))
    return derive_seed(request.seed, "request", len(before.tokens), turn.max_new_tokens, *texts)
