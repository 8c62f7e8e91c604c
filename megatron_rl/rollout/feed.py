"""Turns groups of prompts into a generator's requests, and its turns into records."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Protocol

from megatron_rl.engine.sequences import Request, Turn
from megatron_rl.engine.turns import OpenTurn, SampleLog, first_version
from megatron_rl.models.codec import Codec
from megatron_rl.record import Record
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample, SamplingParams, by_prompt


class Feed(Protocol):
    """Every rank of a replica makes the same calls, and gets the same requests."""

    @property
    def has_one_turn(self) -> bool:
        """Whether `take` returns all that the groups will ever ask for."""

    @property
    def unfinished(self) -> int:
        """How many of the samples that were taken have not ended."""

    @property
    def absent(self) -> int:
        """How many of those a slice's end must not wait for, as they may be waiting for others."""

    def will_own(self, numbers: Sequence[int]) -> list[int]:
        """Returns the groups whose records this rank gets, if the next `take` has these."""

    def take(
        self, groups: Mapping[int, Sequence[Sample]], logs: Mapping[int, SampleLog]
    ) -> list[Request]:
        """Starts these groups, and returns the requests that are known at once.

        A sample goes on from the log under its index, if there is one.
        """

    def arrivals(self, *, wait: bool) -> list[Request]:
        """Returns the requests that have come since the last call. An idle generator may wait."""

    def owns(self, key: int) -> bool:
        """Whether this rank reads that sequence's turns. The others only count them."""

    def deliver(self, key: int, turn: Record) -> None: ...

    def own_groups(self, version: int) -> dict[int, list[Record]]:
        """Returns this rank's groups that have finished since the last call, by number."""

    def pause(self, unfinished: Mapping[int, Record]) -> None:
        """Takes what turns have sampled so far, by key. The generator has forgotten them all."""

    def logs(self) -> dict[int, list[SampleLog]]:
        """Returns those of this rank's other groups, after a pause."""


class SingleTurnFeed:
    """Each sample is one request. The replica's ranks take turns to own a group."""

    has_one_turn, absent = True, 0

    def __init__(self, sampling: SamplingParams, codec: Codec, replica: Ranks) -> None:
        self.unfinished = 0
        self._sampling, self._codec, self._replica = sampling, codec, replica
        self._turn = Turn(max_new_tokens=sampling.max_new_tokens, stop=sampling.stop)
        self._groups_taken = self._samples_taken = 0
        self._own: dict[int, range] = {}  # Each group's keys, by its number.
        self._finished: list[int] = []
        self._prompts: dict[int, tuple[int, Sample]] = {}  # By key, as are the next two.
        self._open: dict[int, OpenTurn] = {}
        self._sampled: dict[int, Record] = {}

    def will_own(self, numbers: Sequence[int]) -> list[int]:
        rank, size = self._replica.rank, self._replica.size
        return list(numbers[(rank - self._groups_taken) % size :: size])

    def take(
        self, groups: Mapping[int, Sequence[Sample]], logs: Mapping[int, SampleLog]
    ) -> list[Request]:
        first, samples = self._samples_taken, list[Sample]()
        own = set(self.will_own(list(groups)))
        for number, group in groups.items():
            if number in own:
                start = first + len(samples)
                keys = self._own[number] = range(start, start + len(group))
                self._prompts |= {key: (number, one) for key, one in zip(keys, group, strict=True)}
                self._finished += [] if group else [number]
            samples += group
        self._groups_taken += len(groups)
        self._samples_taken += len(samples)
        self.unfinished += len(samples)
        places = (place for alike in by_prompt(samples) for place in alike)
        asked = (self._ask(first + n, samples[n], logs.get(samples[n].index)) for n in places)
        return [request for request in asked if request]

    def arrivals(self, *, wait: bool) -> list[Request]:
        return []

    def owns(self, key: int) -> bool:
        return key in self._prompts

    def deliver(self, key: int, turn: Record) -> None:
        self.unfinished -= 1
        if key in self._prompts:
            self._sampled[key] = self._open.pop(key).with_more(turn)
            number = self._prompts[key][0]
            if all(map(self._sampled.__contains__, self._own[number])):
                self._finished.append(number)

    def own_groups(self, version: int) -> dict[int, list[Record]]:
        if not self._finished:  # As after nearly every pass.
            return {}
        numbers, self._finished = sorted(self._finished), []
        return {n: [self._record(key, version) for key in self._own.pop(n)] for n in numbers}

    def pause(self, unfinished: Mapping[int, Record]) -> None:
        for key in unfinished.keys() & self._open.keys():
            self._open[key].sampled = self._open[key].with_more(unfinished[key])

    def logs(self) -> dict[int, list[SampleLog]]:
        return {number: list(map(self._log, keys)) for number, keys in self._own.items()}

    def _ask(self, key: int, sample: Sample, log: SampleLog | None) -> Request | None:
        request = Request(key, sample.prompt_tokens, self._turn, sample.index, self._sampling.seed)
        request = request._replace(images=sample.images) if sample.images else request
        turn = OpenTurn(request, sampled=log.turns[0] if log and log.is_mid_turn else None)
        if key in self._prompts:
            self._open[key] = turn
        if log and log.turns and not log.is_mid_turn:
            self.deliver(key, log.turns[0])
            return None
        return turn.from_scratch()

    def _log(self, key: int) -> SampleLog:
        if key in self._sampled:
            return SampleLog((self._sampled[key],))
        sampled = self._open[key].sampled
        return SampleLog((sampled,), is_mid_turn=True) if sampled else SampleLog()

    def _record(self, key: int, version: int) -> Record:
        (_, prompt), turn = self._prompts.pop(key), self._sampled.pop(key)
        tokens = turn.response.tolist()
        info = Sample(
            prompt=deepcopy(prompt.prompt),
            label=prompt.label,
            metadata=deepcopy(prompt.metadata),
            index=prompt.index,
            group_index=prompt.group_index,
            task=prompt.task,
            response=self._codec.decode_response(tokens),
            finish_reason="stop" if self._codec.is_stop(tokens, self._sampling.stop) else "length",
            policy_version=first_version(turn, version),
        )
        return replace(turn, info=info, images=prompt.images)
