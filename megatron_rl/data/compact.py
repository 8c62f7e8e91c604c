"""A sample with its tokens in arrays, which take a sixth of the memory of Python's numbers."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from megatron_rl.samples import Routes, Sample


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
    """`rest` has the sample's other fields, and none of those that `arrays` has."""

    rest: Sample
    arrays: TokenArrays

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
        return cls(rest, TokenArrays.of(sample))

    def whole(self) -> Sample:
        arrays, tokens = self.arrays, tuple(self.arrays.tokens.tolist())
        mask, log_probs = arrays.loss_mask, arrays.log_probs
        return replace(
            self.rest,
            prompt_tokens=tokens[: arrays.prompt_length],
            response_tokens=tokens[arrays.prompt_length :],
            loss_mask=None if mask is None else tuple(mask.tolist()),
            rollout_log_probs=None if log_probs is None else tuple(log_probs.tolist()),
            routes=arrays.routes,
        )
