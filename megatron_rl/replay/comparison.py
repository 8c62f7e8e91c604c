"""Compares two batches of samples, and explains where they part."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from megatron_rl.image_tokens import images_within
from megatron_rl.ops.token_match import token_match
from megatron_rl.record import Record
from megatron_rl.samples import Sample
from megatron_rl.util.text import excerpt, printable

_CONTEXT_CHARACTERS, _CONTEXT_TOKENS = 40, 6

Segments = Sequence[Record]


@dataclass(frozen=True)
class SampleMatch:
    place: int
    prompts_equal: bool
    match: float
    first_divergence: int | None  # A place in the response.


def match_samples(
    places: Sequence[int],
    a: Sequence[Segments],
    b: Sequence[Segments],
    device: torch.device | str = "cpu",
) -> list[SampleMatch]:
    """An episode's later segments count as the rest of its response."""
    if not places:
        return []
    rows = token_match(*_ragged(a, device), *_ragged(b, device)).tolist()
    images = [[images_within(s[0].prompt, s[0].images) for s in side] for side in (a, b)]
    for row, ours, theirs in zip(rows, *images, strict=True):
        row[0] = row[0] and ours == theirs
    return [
        SampleMatch(place, bool(equal), agree / size if size else 1.0, None if at < 0 else at)
        for place, (equal, agree, size, at) in zip(places, rows, strict=True)
    ]


@dataclass(frozen=True)
class RolloutComparison:
    counts: tuple[int, int]
    samples: list[SampleMatch]  # Empty where the counts differ, as nothing can be paired.
    # By place. The explanations need only those of `places_to_show`.
    pairs: Mapping[int, tuple[Sample, Sample]] = field(default_factory=dict)

    @classmethod
    def of(cls, a: Sequence[Sample], b: Sequence[Sample]) -> "RolloutComparison":
        if len(a) != len(b):
            return cls((len(a), len(b)), [])
        records = [[[Record.of(sample)] for sample in side] for side in (a, b)]
        matches = match_samples(range(len(a)), records[0], records[1])
        return cls((len(a), len(b)), matches, dict(enumerate(zip(a, b, strict=True))))

    @property
    def places_to_show(self) -> list[int]:
        return [*self._unequal_prompts[:1], *(sample.place for sample in self._worst)]

    @property
    def _unequal_prompts(self) -> list[int]:
        return [sample.place for sample in self.samples if not sample.prompts_equal]

    @property
    def _worst(self) -> list[SampleMatch]:
        diverged = [sample for sample in self.samples if sample.first_divergence is not None]
        return sorted(diverged, key=lambda sample: sample.match)[:3]

    @property
    def mean_match(self) -> float:
        return fmean(self._matches)

    @property
    def min_match(self) -> float:
        return min(self._matches)

    @property
    def _matches(self) -> list[float]:
        a, b = self.counts
        return [sample.match for sample in self.samples] or [float(a == b)]

    def mismatch_of_inputs(self, names: tuple[str, str]) -> str | None:
        """Returns the reason, if the responses cannot be compared at all."""
        a, b = self.counts
        if a != b:
            return f"the sample counts differ: {a} {names[0]}, {b} {names[1]}"
        if not (unequal := self._unequal_prompts):
            return None
        pair = self.pairs[unequal[0]]
        views = _around([str(s.prompt) for s in pair], [s.prompt_tokens for s in pair], names)
        what = "images" if pair[0].prompt_tokens == pair[1].prompt_tokens else "tokens"
        heading = f"the prompt {what} differ in {len(unequal)} of {a} samples"
        return "\n".join([f"{heading}, first in sample {unequal[0]}:", *views])

    def passes(self, min_match: float) -> bool:
        """The mean must be above the threshold, and a threshold of 1 means identical."""
        return self.mean_match > min_match or self.min_match == 1

    def worst_samples(self, names: tuple[str, str]) -> Iterator[str]:
        for worst in self._worst:
            yield (
                f"sample {worst.place}: match {worst.match:.3f}, first diverges at response "
                f"token {worst.first_divergence}"
            )
            pair = self.pairs[worst.place]
            yield from _around([s.response for s in pair], [s.response_tokens for s in pair], names)


def _ragged(samples: Sequence[Segments], device: torch.device | str) -> list[Tensor]:
    offsets = [0, *accumulate(sum(len(one.tokens) for one in sample) for sample in samples)]
    tokens = np.concatenate([one.tokens for sample in samples for one in sample])
    prompt_lengths = np.array([sample[0].prompt_length for sample in samples], dtype=np.int64)
    return [torch.as_tensor(values, device=device) for values in (tokens, offsets, prompt_lengths)]


def _around(
    texts: list[str], tokens: list[tuple[int, ...]], names: tuple[str, str]
) -> Iterator[str]:
    """Yields both texts with a mark where they part, and the ids from where those part."""
    character, token = _common_length(*texts), _common_length(*tokens)
    start = max(character - _CONTEXT_CHARACTERS, 0)
    for name, text, ids in zip(names, texts, tokens, strict=True):
        before, after = text[start:character], text[character : character + _CONTEXT_CHARACTERS]
        shown = printable(f"{'…' if start else ''}{before}»{after}")
        following = excerpt(list(ids[token : token + _CONTEXT_TOKENS]))
        yield f"  {name:>{max(map(len, names))}}: {shown}  {following}"


def _common_length(a: Sequence[object], b: Sequence[object]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((place for place, (x, y) in pairs if x != y), min(len(a), len(b)))
