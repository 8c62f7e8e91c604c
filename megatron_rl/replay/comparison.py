"""Compares two batches of samples, and explains where they part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from megatron_rl.ops.token_match import token_match
from megatron_rl.samples import Sample
from megatron_rl.util.text import excerpt, printable

_CONTEXT_CHARACTERS, _CONTEXT_TOKENS = 40, 6


@dataclass(frozen=True)
class SampleMatch:
    place: int
    prompts_equal: bool
    match: float
    first_divergence: int | None  # A place in the response.


@dataclass(frozen=True)
class Comparison:
    a: Sequence[Sample]
    b: Sequence[Sample]
    samples: list[SampleMatch]  # Empty where the counts differ, as nothing can be paired.

    @classmethod
    def of(
        cls, a: Sequence[Sample], b: Sequence[Sample], device: torch.device | str = "cpu"
    ) -> "Comparison":
        if len(a) != len(b):
            return cls(a, b, [])
        rows = token_match(*_ragged(a, device), *_ragged(b, device)).tolist()
        samples = [
            SampleMatch(place, bool(equal), agree / size if size else 1.0, None if at < 0 else at)
            for place, (equal, agree, size, at) in enumerate(rows)
        ]
        return cls(a, b, samples)

    @property
    def mean_match(self) -> float:
        return fmean(self._matches)

    @property
    def min_match(self) -> float:
        return min(self._matches)

    @property
    def _matches(self) -> list[float]:
        return [sample.match for sample in self.samples] or [float(len(self.a) == len(self.b))]

    def mismatch_of_inputs(self, names: tuple[str, str]) -> str | None:
        """Why the responses cannot be compared at all."""
        if len(self.a) != len(self.b):
            return f"the sample counts differ: {len(self.a)} {names[0]}, {len(self.b)} {names[1]}"
        unequal = [sample.place for sample in self.samples if not sample.prompts_equal]
        if not unequal:
            return None
        pair = (self.a[unequal[0]], self.b[unequal[0]])
        views = _around([str(s.prompt) for s in pair], [s.prompt_tokens for s in pair], names)
        heading = f"the prompt tokens differ in {len(unequal)} of {len(self.a)} samples"
        return "\n".join([f"{heading}, first in sample {unequal[0]}:", *views])

    def passes(self, min_match: float) -> bool:
        """The mean must be above the threshold, and a threshold of 1 means identical."""
        return self.mean_match > min_match or self.min_match == 1

    def worst_samples(self, names: tuple[str, str], count: int = 3) -> Iterator[str]:
        diverged = [sample for sample in self.samples if sample.first_divergence is not None]
        for worst in sorted(diverged, key=lambda sample: sample.match)[:count]:
            yield (
                f"sample {worst.place}: match {worst.match:.3f}, first diverges at response "
                f"token {worst.first_divergence}"
            )
            pair = (self.a[worst.place], self.b[worst.place])
            yield from _around([s.response for s in pair], [s.response_tokens for s in pair], names)


def _ragged(samples: Sequence[Sample], device: torch.device | str) -> list[Tensor]:
    parts = [(sample.prompt_tokens, sample.response_tokens) for sample in samples]
    offsets = [0, *accumulate(len(prompt) + len(response) for prompt, response in parts)]
    tokens = np.fromiter(chain.from_iterable(chain.from_iterable(parts)), np.int32, offsets[-1])
    prompt_lengths = np.array([len(prompt) for prompt, _ in parts], dtype=np.int64)
    return [torch.as_tensor(values, device=device) for values in (tokens, offsets, prompt_lengths)]


def _around(
    texts: list[str], tokens: list[tuple[int, ...]], names: tuple[str, str]
) -> Iterator[str]:
    """Both texts with a mark where they part, and the ids from where those part."""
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
