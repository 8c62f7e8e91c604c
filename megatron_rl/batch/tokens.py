"""The records that one replica trains on or scores."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_rl.batch.table import prompt_key
from megatron_rl.errors import InputError
from megatron_rl.record import ROLLOUT_LOG_PROBS, Record, joined_column


class TokenBatch:
    """Each record is one segment. Training adds columns of its own to those that they bring."""

    def __init__(self, records: Sequence[Record], forks: Sequence[int] = ()) -> None:
        """`forks` are the places of those that are of the same episode as the one before."""
        self.records, self.forks = records, forks
        self.prompt_key = np.array(list(map(prompt_key, records)), np.int64)
        self.prompt_length = np.array([one.prompt_length for one in records], np.int64)
        self.response_length = np.array([len(one.response) for one in records], np.int64)
        trained = (np.count_nonzero(one.trained_mask()) for one in records)
        self.column_starts = np.cumsum([0, *trained])
        self.token_columns: dict[str, Tensor] = {}  # With a value for each trained token.
        self.sample_columns: dict[str, np.ndarray] = {}  # With one for each record.
        self.scored: set[str] = set()  # Columns that a model has filled, on the ranks with a loss.

    def __len__(self) -> int:
        return len(self.records)

    def trained_ids(self) -> np.ndarray:
        parts = [one.response[one.trained_mask()] for one in self.records]
        return np.concatenate([np.empty(0, np.int32), *parts])

    def has_recorded(self, name: str) -> bool:
        return any(name in one.columns for one in self.records)

    def fill_recorded(self, name: str) -> None:
        """Makes a token column of one that some records may lack."""
        parts = [
            _at_trained_tokens(one, name) if name in one.columns else int(one.trained_mask().sum())
            for one in self.records
        ]
        self.token_columns[name] = torch.from_numpy(joined_column(name, parts))

    def recorded(self, name: str, members: range) -> np.ndarray:
        """Returns a column of these records at their trained tokens, with fractions in fp32."""
        parts = [_at_trained_tokens(self.records[member], name) for member in members]
        column = np.concatenate(parts) if parts else np.empty(0)
        return column.astype(np.float32) if column.dtype.kind == "f" else column


def _at_trained_tokens(record: Record, name: str) -> np.ndarray:
    mask = record.trained_mask()
    if name in record.columns:
        return record.response_column(name)[mask]
    if name != ROLLOUT_LOG_PROBS:  # Another trainer's recording may lack those.
        raise InputError(f"a sample has no column {name!r}, only {sorted(record.columns)}")
    return np.full(np.count_nonzero(mask), np.nan)
