"""Turns groups of prompts into a generator's requests, and its turns into records."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Protocol

from megatron_rl.engine.sequences import Request, Turn
from megatron_rl.models.codec import Codec
from megatron_rl.record import Record
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample, SamplingParams, by_prompt


@dataclass(frozen=True)
class PromptGroups:
    """Groups of samples to generate. Only the replica that takes a group draws its prompts."""

    sizes: Sequence[int]
    draw: Callable[[int], Sequence[Sample]]  # From a group's number to its tokenized samples.


class Feed(Protocol):
    """Every rank of a replica makes the same calls, and gets the same requests."""

    @property
    def has_one_turn(self) -> bool:
        """Whether `take` returns all that the groups will ever ask for."""

    @property
    def unfinished(self) -> int:
        """How many of the samples that were taken have not ended."""

    def take(self, groups: Mapping[int, Sequence[Sample]]) -> list[Request]:
        """Starts these groups, and returns the requests that are known at once."""

    def arrivals(self, *, wait: bool) -> list[Request]:
        """Returns the requests that have come since the last call. An idle generator may wait."""

    def deliver(self, key: int, turn: Record) -> None: ...

    def own_groups(self, version: int) -> dict[int, list[Record]]:
        """Returns this rank's finished groups by number."""


class SingleTurnFeed:
    """Each sample is one request. The replica's ranks take turns to own a group."""

    has_one_turn = True

    def __init__(self, sampling: SamplingParams, codec: Codec, replica: Ranks) -> None:
        self.unfinished = 0
        self._sampling, self._codec, self._replica = sampling, codec, replica
        self._turn = Turn(max_new_tokens=sampling.max_new_tokens, stop=sampling.stop)
        self._groups_taken = self._samples_taken = 0
        self._own: dict[int, range] = {}  # Each group's keys, by its number.
        self._prompts: dict[int, Sample] = {}  # By key, as is the next.
        self._sampled: dict[int, Record] = {}

    def take(self, groups: Mapping[int, Sequence[Sample]]) -> list[Request]:
        first, samples = self._samples_taken, list[Sample]()
        for number, group in groups.items():
            if self._groups_taken % self._replica.size == self._replica.rank:
                start = first + len(samples)
                keys = self._own[number] = range(start, start + len(group))
                self._prompts |= dict(zip(keys, group, strict=True))
            self._groups_taken += 1
            samples += group
        self._samples_taken += len(samples)
        self.unfinished += len(samples)
        turn, seed = self._turn, self._sampling.seed
        return [
            Request(first + place, samples[place].prompt_tokens, turn, samples[place].index, seed)
            for alike in by_prompt(samples)
            for place in alike
        ]

    def arrivals(self, *, wait: bool) -> list[Request]:
        return []

    def deliver(self, key: int, turn: Record) -> None:
        self.unfinished -= 1
        if key in self._prompts:
            self._sampled[key] = turn

    def own_groups(self, version: int) -> dict[int, list[Record]]:
        return {n: [self._record(key, version) for key in keys] for n, keys in self._own.items()}

    def _record(self, key: int, version: int) -> Record:
        prompt, turn = self._prompts[key], self._sampled[key]
        tokens = turn.response.tolist()
        info = Sample(
            prompt=deepcopy(prompt.prompt),
            label=prompt.label,
            metadata=deepcopy(prompt.metadata),
            index=prompt.index,
            group_index=prompt.group_index,
            response=self._codec.decode_response(tokens),
            finish_reason="stop" if self._codec.is_stop(tokens, self._sampling.stop) else "length",
            policy_version=version,
        )
        return replace(turn, info=info)
