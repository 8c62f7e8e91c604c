"""The samples that one replica trains on or scores, as flat arrays."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_rl.algorithms.columns import BEHAVIOUR
from megatron_rl.batch.table import prompt_key
from megatron_rl.data.compact import TokenArrays


class TokenBatch:
    """A column has a value for each trained token, or one for each sample that all of its share."""

    def __init__(self, samples: Sequence[TokenArrays]) -> None:
        self.prompt_key = np.array([prompt_key(sample) for sample in samples], np.int64)
        self.prompt_length = np.array([sample.prompt_length for sample in samples], np.int64)
        self.response_length = np.array([sample.response_length for sample in samples], np.int64)
        self.routes = [sample.routes for sample in samples]
        self.starts = np.cumsum([0, *(len(sample.tokens) for sample in samples)])
        self.tokens = np.empty(self.starts[-1], np.int32)
        self.is_trained = np.zeros(self.starts[-1], np.bool_)
        masks = [sample.trained_mask() for sample in samples]
        self.column_starts = np.cumsum([0, *map(np.count_nonzero, masks)])
        behaviour = np.full(self.column_starts[-1], np.nan, np.float32)
        for place, (sample, mask) in enumerate(zip(samples, masks, strict=True)):
            start, stop = self.starts[place : place + 2]
            self.tokens[start:stop] = sample.tokens
            self.is_trained[start + sample.prompt_length : stop] = mask
            if sample.log_probs is not None:
                behaviour[slice(*self.column_starts[place : place + 2])] = sample.log_probs[mask]
        self.token_columns: dict[str, Tensor] = {BEHAVIOUR: torch.from_numpy(behaviour)}
        self.sample_columns: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.prompt_length)

    def prompt(self, place: int) -> np.ndarray:
        return self.tokens[self.starts[place] :][: self.prompt_length[place]]

    def trained_places(self, place: int) -> np.ndarray:
        """Returns the places in a sample's response that are trained on."""
        start = self.starts[place] + self.prompt_length[place]
        return np.flatnonzero(self.is_trained[start : self.starts[place + 1]])
