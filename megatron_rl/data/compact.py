"""A sample with its tokens in arrays, which take a sixth of the memory of Python's numbers."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from megatron_rl.samples import SHARED_BY_SEGMENTS, Episode, Routes, Sample


@dataclass(frozen=True, slots=True)
class TokenArrays:
    """All that training needs of a sample. The mask and the log-probs cover the response."""

    tokens: NDArray[np.int32]  # The prompt, and then the response.
    prompt_length: int
    loss_mask: NDArray[np.int8] | None
    log_probs: NDArray[np.float64] | None
    routes: Routes | None

    @classmethod
    def of(cls, sample: Sample) -> "TokenArrays":
        mask, log_probs = sample.loss_mask, sample.rollout_log_probs
        return cls(
            np.fromiter(map(int, chain(sample.prompt_tokens, sample.response_tokens)), np.int32),
            len(sample.prompt_tokens),
            None if mask is None else np.fromiter(map(int, mask), np.int8),
            None if log_probs is None else np.fromiter(map(float, log_probs), np.float64),
            sample.routes,
        )

    @property
    def response_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def trained_mask(self) -> NDArray[np.bool_]:
        """Returns whether each token of the response is trained on."""
        if self.loss_mask is None:
            return np.ones(self.response_length, np.bool_)
        return self.loss_mask != 0


@dataclass(frozen=True, slots=True)
class CompactSample:
    """`rest` has the sample's other fields, and none of those that `arrays` and `later` have."""

    rest: Sample
    arrays: TokenArrays
    later: tuple["CompactSample", ...] = ()  # An episode's further segments.

    @classmethod
    def of(cls, sample: Sample) -> "CompactSample":
        rest = replace(
            sample,
            prompt_tokens=(),
            response_tokens=(),
            loss_mask=None,
            rollout_log_probs=None,
            routes=None,
        )
        if not isinstance(rest, Episode):
            return cls(rest, TokenArrays.of(sample))
        return cls(replace(rest, later=()), TokenArrays.of(sample), tuple(map(cls.of, rest.later)))

    @property
    def segment_arrays(self) -> list[TokenArrays]:
        return [self.arrays, *(segment.arrays for segment in self.later)]

    @property
    def sampled_length(self) -> int:
        """An episode's response also holds its observations, which do not count."""
        if self.rest.messages is None:
            return self.arrays.response_length
        return sum(int(arrays.trained_mask().sum()) for arrays in self.segment_arrays)

    def segments(self) -> list["CompactSample"]:
        shared = {name: getattr(self.rest, name) for name in SHARED_BY_SEGMENTS}
        later = (replace(one, rest=replace(one.rest, **shared)) for one in self.later)
        return [replace(self, later=()), *later]

    def whole(self) -> Sample:
        arrays, tokens = self.arrays, tuple(self.arrays.tokens.tolist())
        mask, log_probs = arrays.loss_mask, arrays.log_probs
        if isinstance(rest := self.rest, Episode):
            rest = replace(rest, later=tuple(segment.whole() for segment in self.later))
        return replace(
            rest,
            prompt_tokens=tokens[: arrays.prompt_length],
            response_tokens=tokens[arrays.prompt_length :],
            loss_mask=None if mask is None else tuple(mask.tolist()),
            rollout_log_probs=None if log_probs is None else tuple(log_probs.tolist()),
            routes=arrays.routes,
        )
