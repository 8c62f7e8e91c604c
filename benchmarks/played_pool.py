"""The engine and the peers of a large job's first rank, under partial rollouts."""

import pickle
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import starmap
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.lengths import Lognormal
from benchmarks.played_job import (
    GROUP,
    PROMPT,
    RANKS,
    RESPONSE,
    SPECIAL_TOKENS,
    InstantActor,
    PlayedRanks,
)
from benchmarks.workload import reward
from megatron_rl.batch.table import SampleTable
from megatron_rl.engine.turns import SampleLog
from megatron_rl.record import ROLLOUT_LOG_PROBS, WEIGHT_VERSIONS, Record
from megatron_rl.rollout import partial
from megatron_rl.rollout.generator import Deliver
from megatron_rl.rollout.policies import Partial
from megatron_rl.samples import Sample

LENGTHS = Lognormal(RESPONSE)
_TOKENS = np.random.default_rng(0).integers(SPECIAL_TOKENS, 49152, PROMPT + LENGTHS.cap, np.int32)
_LOG_PROBS = -np.random.default_rng(0).random(LENGTHS.cap)
_VERSIONS = np.zeros(LENGTHS.cap, np.int32)


@dataclass
class _Group:
    lengths: list[int]
    ticks: int = 0
    owner: int = -1

    def __post_init__(self) -> None:
        self.longest = max(self.lengths)


class Peers:
    """Follows every group of the pool, to say what the other ranks would, off the clock."""

    def __init__(self, policy: Partial, replica: int) -> None:
        self.pool: dict[int, _Group] = {}
        self.taken: list[tuple[int, _Group]] = []
        self.asked: dict[int, list[tuple[int, bool]]] = defaultdict(list)  # Of the first rank.
        self.is_between_steps = True
        self._policy, self._replica, self._seconds = policy, replica, 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Every rank deals and chooses alike, so the peers take the first rank's decisions."""
        deal, choose = partial.deal, Partial.choose

        def dealt(*arguments: Any) -> dict[int, int]:
            self._move(replicas := deal(*arguments))
            return replicas

        def chosen(*arguments: Any) -> list[int] | None:
            if places := choose(*arguments):
                numbers = list(self.pool)
                self.taken = [(numbers[place], self.pool.pop(numbers[place])) for place in places]
            return places

        with patch.object(partial, "deal", dealt), patch.object(Partial, "choose", chosen):
            yield

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        start = time.thread_time()  # The rewards' thread may work meanwhile, and that counts.
        yield
        self._seconds += time.thread_time() - start

    def take_seconds(self) -> float:
        seconds, self._seconds, self.is_between_steps = self._seconds, 0.0, True
        return seconds

    def costs(self) -> list[dict[int, int]]:
        held, growth = [dict[int, int]() for _ in range(RANKS)], PROMPT + 1 + LENGTHS.cap // 4
        for number, group in self.pool.items():
            if left := sum(length > group.ticks for length in group.lengths):
                held[group.owner][number] = left * (group.ticks + growth)
        return held

    def vote(self) -> np.ndarray:
        """Ends a slice, and returns whether each group has finished."""
        for group in self.pool.values():
            group.ticks += self._policy.slice_len
        return np.array([group.ticks >= group.longest for group in self.pool.values()])

    def logs(self, number: int, is_whole: bool) -> list[SampleLog]:
        ticks, lengths = self.pool[number].ticks, self.pool[number].lengths
        logs = [SampleLog((_record(min(n, ticks)),), is_mid_turn=n > ticks) for n in lengths]
        return logs if is_whole else [log.bare() for log in logs]

    def segments(self, place: int, with_pixels: bool) -> list[Record]:
        return [_record(self.taken[place // GROUP][1].lengths[place % GROUP])]

    def tables(self) -> list[tuple[list[int], SampleTable]]:
        places = range(len(self.taken) * GROUP)
        lengths = np.array([group.lengths for _, group in self.taken]).ravel()
        numbers, owners = np.repeat([(n, group.owner) for n, group in self.taken], GROUP, 0).T
        alike = SampleTable.of([_record(1).with_info(group_index=0)], 0).select([0] * len(places))
        counts = ("response_length", "sampled_length", "trained_tokens", "versioned_tokens")
        columns = dict.fromkeys(counts, lengths) | {"reward": np.array(list(map(reward, places)))}
        table = replace(alike, owner=owners, group=numbers, prompt_key=numbers, **columns)
        shares = (np.flatnonzero(owners == rank).tolist() for rank in range(RANKS))
        return [(share, table.select(share)) for share in shares]

    def _move(self, replicas: Mapping[int, int]) -> None:
        with self.off_the_clock():
            dealt, size = [0] * RANKS, self._replica
            self.asked.clear()
            for number, replica in sorted(replicas.items()):
                owner, indices = replica * size + dealt[replica] % size, _indices(number)
                dealt[replica] += 1
                group = self.pool.get(number) or _Group(list(map(LENGTHS.of, indices)))
                if group.owner == 0:
                    for rank in range(replica * size, (replica + 1) * size):
                        self.asked[rank].append((number, rank == owner))
                self.pool[number], group.owner = group, owner


def _indices(number: int) -> range:
    return range(number * GROUP, (number + 1) * GROUP)


def _record(length: int) -> Record:
    columns = {ROLLOUT_LOG_PROBS: _LOG_PROBS[:length], WEIGHT_VERSIONS: _VERSIONS[:length]}
    return Record(_TOKENS[: PROMPT + length], PROMPT, columns)


@dataclass(frozen=True)
class PoolRanks(PlayedRanks):
    """It pickles all that this rank sends, and unpickles all that the peers would."""

    peers: Any = None
    _own_places: list[int] = field(default_factory=list)

    def gather(self, value: Any) -> list[Any]:
        match value:
            case (list(places), SampleTable()):
                self._own_places[:], make = places, self.peers.tables
            case dict() if self.peers.is_between_steps:
                self.peers.is_between_steps, make = False, self.peers.costs
            case _:
                return super().gather(value)
        with self.peers.off_the_clock():
            own, *others = make()
            assert (
                sorted(value) == list(own)
                if isinstance(value, dict)
                else sorted(value[0]) == own[0]
            )
            inbox = list(map(pickle.dumps, others))
        return list(map(pickle.loads, [pickle.dumps(value), *inbox]))

    def exchange(self, outgoing: Mapping[int, Any]) -> dict[int, Any]:
        """A step fetches the carried groups' logs, and later the samples to train on."""
        for value in {id(one): one for peer, one in outgoing.items() if peer}.values():
            bytearray(pickle.dumps(value, protocol=5))
        with self.peers.off_the_clock():
            incoming = self._answers() if self._asked else self._requests(outgoing)
            inbox = {peer: pickle.dumps(one, protocol=5) for peer, one in incoming.items() if peer}
        own = {0: outgoing[0]} if 0 in outgoing else {}
        return own | {peer: pickle.loads(inbox.pop(peer)) for peer in list(inbox)}

    def start_sum(self, tensor: torch.Tensor) -> Any:
        """A vote lasts one pass, in which the replica starts on the next slice."""
        with self.peers.off_the_clock():
            states, finished = tensor.numpy()[:-1], self.peers.vote()
            assert finished[states > 0].all()
            states[:] = finished
        return SimpleNamespace(is_completed=iter([False, True]).__next__, wait=lambda: None)

    def _requests(self, wanted: Mapping[int, Any]) -> Mapping[int, Any]:
        self._asked.append(wanted)
        if not self._own_places:
            return self.peers.asked
        keys = [(place, False) for place in self._own_places]
        return dict.fromkeys(range(self.replica, 2 * self.replica), keys)

    def _answers(self) -> dict[int, Any]:
        answer = self.peers.segments if self._own_places else self.peers.logs
        self._own_places.clear()
        return {peer: list(starmap(answer, keys)) for peer, keys in self._asked.pop().items()}


@dataclass(frozen=True)
class ReplicaRanks(PlayedRanks):
    """Each rank tells the others the prompts of the groups that it owns."""

    peers: Any = None

    def concatenate(self, items: Any) -> list[Any]:
        with self.peers.off_the_clock():
            owners = {number: group.owner for number, group in self.peers.pool.items()}
            theirs = [n for n, owner in owners.items() if 0 < owner < self.count]
            told = [(n, Sample(prompt_tokens=tuple(_TOKENS[:PROMPT].tolist()))) for n in theirs]
            inbox = pickle.dumps(told)
        return pickle.loads(pickle.dumps(items)) + pickle.loads(inbox)


class SlicedActor(InstantActor):
    """It makes every pass, and delivers a piece in the one that would sample its last token."""

    def __init__(self, codec: Any, ranks: PoolRanks) -> None:
        super().__init__(codec, ranks)
        self.info = replace(self.info, replica=ReplicaRanks(count=ranks.replica, peers=ranks.peers))
        self._tokens, self._log_probs = _TOKENS[PROMPT:].tolist(), _LOG_PROBS.tolist()
        self._passes, self._due = 0, defaultdict[int, list[Any]](list)
        self._had: dict[int, int] = {}  # By key.
        self._pool, self._end = ranks.peers.pool, min(codec.eos_ids)

    def generating(self, sampling: Any) -> Any:
        return nullcontext()

    def submit(self, requests: Any, *, is_last: bool = False) -> None:
        for request in requests:
            if request.past:  # The engine keeps a sequence as a list.
                self._had[request.key] = len(request.past.response.tolist())
            number, member = divmod(request.sample_id, GROUP)
            left = self._pool[number].lengths[member] - self._had.setdefault(request.key, 0)
            count = min(left, request.turn.max_new_tokens)
            self._due[self._passes + count].append((request, count, count == left))

    def step(self, deliver: Deliver) -> bool:
        if not self._due:
            return False
        self._passes += 1
        for request, count, ends in self._due.pop(self._passes, ()):
            deliver(request.key, self._piece(request, count, ends))
        return True

    def abort(self, key: int) -> None:
        del self._had[key]

    def interrupt(self, deliver: Deliver) -> None:
        for due, turns in self._due.items():
            for request, count, _ in turns:
                if sampled := count - (due - self._passes):
                    deliver(request.key, self._piece(request, sampled, False))
        self._due.clear()
        self._had.clear()

    def _piece(self, request: Any, count: int, ends: bool) -> Record:
        start = self._had[request.key]
        stop = self._had[request.key] = start + count
        tokens = self._tokens[start:stop]
        if ends:
            tokens[-1] = self._end
        return Record.of_turn(request.tokens, tokens, self._log_probs[start:stop])
