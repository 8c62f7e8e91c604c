"""A rollout of episodes, as a generator sees it.

Episodes run on the first rank of a replica. Between two passes, that rank tells the others what has
arrived, so that their schedulers still agree.
"""

import asyncio
import pickle
from collections import deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from megatron_rl.engine.sequences import Request
from megatron_rl.episodes.request_queue import RequestQueue
from megatron_rl.episodes.transcript import EpisodeSetup
from megatron_rl.record import Record
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample

Play = Callable[[Sample, RequestQueue, int], Coroutine[Any, Any, Record]]
Start = Callable[[Coroutine[Any, Any, Record]], Future[Record]]
Arrivals = tuple[list[Request], int]  # And how many episodes have ended.

_BRIEF_SECONDS = 0.002  # Other replicas may be waiting for this one's vote.
# Agents can wait for each other, through a shared limit or a call that blocks their worker.
_AGENT_PATIENCE_SECONDS, _LATER_PATIENCE_SECONDS = 60.0, 0.1


class EpisodeFeed:
    has_one_turn = False

    def __init__(
        self,
        setup: EpisodeSetup,
        replica: Ranks,
        most_live: int,
        play: Play,
        start: Start,
        *,
        has_agents: bool,
    ) -> None:
        """`start` runs a coroutine on the episodes' event loop."""
        self.unfinished = 0
        self._setup, self._replica, self._play, self._start = setup, replica, play, start
        self._queue, self._room = RequestQueue(most_live), asyncio.Semaphore(most_live)
        self._groups: dict[int, list[Future[Record]]] = {}
        self._started = 0
        self._sending: deque[dist.Work] = deque()
        self._patience = _AGENT_PATIENCE_SECONDS if has_agents else None

    def take(self, groups: Mapping[int, Sequence[Sample]]) -> list[Request]:
        for number, group in groups.items():
            self.unfinished += len(group)
            if self._replica.rank == 0:
                self._queue.expect(len(group))
                orders = enumerate(group, self._started)
                self._groups[number] = [self._start(self._run(row, n)) for n, row in orders]
                self._started += len(group)
        return []

    def arrivals(self, *, wait: bool) -> list[Request]:
        if self._setup.config.lockstep_episodes and not wait:
            return []
        requests, ended = self._broadcast(
            self._collect(wait) if self._replica.rank == 0 else ([], 0)
        )
        self.unfinished -= ended
        return requests

    def deliver(self, key: int, turn: Record) -> None:
        if self._replica.rank == 0:
            self._queue.deliver(key, turn)

    def own_groups(self, version: int) -> dict[int, list[Record]]:
        while self._sending:
            self._sending.popleft().wait()
        return {
            number: [future.result().with_info(policy_version=version) for future in group]
            for number, group in self._groups.items()
        }

    def cancel(self) -> None:
        for future in (future for group in self._groups.values() for future in group):
            future.cancel()

    async def _run(self, row: Sample, order: int) -> Record:
        fault = None
        try:
            async with self._room:
                return await self._play(row, self._queue, order)
        except BaseException as error:
            fault = error
            raise
        finally:
            self._queue.end_episode(fault)

    def _collect(self, wait: bool) -> Arrivals:
        if wait and not self._setup.config.lockstep_episodes:
            self._queue.wait_for_any(_BRIEF_SECONDS)
        elif wait and not self._queue.wait_for_all(self._patience):
            self._setup.note_once(
                "lockstep",
                f"some agents were silent for {_AGENT_PATIENCE_SECONDS:g} s while others waited "
                "for their turn, so batches now depend on timing, and rounding with them",
            )
            self._patience = _LATER_PATIENCE_SECONDS
        return self._queue.collect()

    def _broadcast(self, arrivals: Arrivals) -> Arrivals:
        """Returns the first rank's arrivals. That rank does not wait, or a pipeline would drain."""
        if (group := self._replica.group) is None or self._replica.size == 1:
            return arrivals
        content = bytearray(pickle.dumps(arrivals) if any(arrivals) else b"")
        length = torch.tensor([len(content)])
        if self._replica.rank == 0:
            while self._sending and self._sending[0].is_completed():
                self._sending.popleft().wait()
            parts = [length, torch.frombuffer(content, dtype=torch.uint8)] if content else [length]
            self._sending += [group.broadcast(part, 0) for part in parts]
            return arrivals
        group.broadcast(length, 0).wait()
        if not length:
            return [], 0
        received = torch.empty(int(length), dtype=torch.uint8)
        group.broadcast(received, 0).wait()
        return pickle.loads(received.numpy().data)
