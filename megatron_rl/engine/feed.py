"""What a generator is asked for. It sees tokens alone, whether a sample has one turn or many."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

from megatron_rl.engine.sequences import Turn
from megatron_rl.models.codec import Codec
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Routes, Sample, SampleMixin, SamplingParams, by_prompt

Wait = Literal["not at all", "briefly", "for all"]


@dataclass(frozen=True)
class Requests:
    """Groups of samples to generate. Only the replica that takes a group draws its prompts."""

    sizes: Sequence[int]
    draw: Callable[[int], Sequence[Sample]]  # From a group's number to its tokenized samples.


class Request(NamedTuple):
    """A new key starts a sequence with `tokens` as its prompt, and a known key appends them.

    Without a turn, it says that the sequence is no longer needed.
    """

    key: int
    tokens: tuple[int, ...] = ()
    turn: Turn | None = None
    sample_id: int = 0
    seed: int = 0


class Feed(Protocol):
    """Every rank of a replica makes the same calls, and gets the same requests."""

    @property
    def requests(self) -> Requests: ...

    @property
    def has_one_turn(self) -> bool:
        """Whether `take` returns all that the groups will ever ask for."""

    @property
    def unfinished(self) -> int:
        """How many of the samples that were taken have not ended."""

    def take(self, numbers: Sequence[int]) -> list[Request]:
        """Starts these groups, and returns the requests that are known at once."""

    def arrivals(self, wait: Wait) -> list[Request]:
        """Returns the requests that have come since the last call."""

    def deliver(self, key: int, tokens: Sequence[int], log_probs: Sequence[float]) -> None:
        """Hands over what a turn has sampled."""

    def own_groups(self, version: int, routes: Mapping[int, Routes]) -> dict[int, list[Sample]]:
        """Returns this rank's finished groups by number. `routes` are by key, if any are kept."""


class OneTurn:
    """Each sample is one request. The replica's ranks take turns to own a group."""

    has_one_turn = True

    def __init__(
        self, requests: Requests, sampling: SamplingParams, codec: Codec, replica: Ranks
    ) -> None:
        self.requests, self.unfinished = requests, 0
        self._sampling, self._codec, self._replica = sampling, codec, replica
        self._turn = Turn(max_new_tokens=sampling.max_new_tokens, stop=sampling.stop)
        self._groups_taken = self._samples_taken = 0
        self._own: dict[int, dict[int, Sample]] = {}  # By the group's number, and then by key.
        self._sampled: dict[int, tuple[Sequence[int], Sequence[float]]] = {}

    def take(self, numbers: Sequence[int]) -> list[Request]:
        first, samples = self._samples_taken, list[Sample]()
        for number in numbers:
            group = self.requests.draw(number)
            if self._groups_taken % self._replica.size == self._replica.rank:
                self._own[number] = dict(enumerate(group, first + len(samples)))
                self._sampled |= dict.fromkeys(self._own[number], ((), ()))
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

    def arrivals(self, wait: Wait) -> list[Request]:
        return []

    def deliver(self, key: int, tokens: Sequence[int], log_probs: Sequence[float]) -> None:
        self.unfinished -= 1
        if key in self._sampled:
            self._sampled[key] = tokens, log_probs

    def own_groups(self, version: int, routes: Mapping[int, Routes]) -> dict[int, list[Sample]]:
        groups = {}
        for number, samples in self._own.items():
            outputs = [
                replace(
                    self._codec.completion(*self._sampled.pop(key), self._sampling, version),
                    routes=routes.get(key),
                )
                for key in samples
            ]
            groups[number] = SampleMixin.merge_outputs(list(samples.values()), outputs)
        return groups
