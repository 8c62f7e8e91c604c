"""A few numbers for each sample of a step. Every rank has them all."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatron_rl.data.compact import CompactSample, TokenArrays

Integers = NDArray[np.int64]


class Row(NamedTuple):
    """What a sample's owner tells the other ranks about it."""

    group: int
    prompt_key: int
    prompt_length: int
    response_length: int
    trained_tokens: int
    reward: float
    is_truncated: bool

    @classmethod
    def of(cls, sample: CompactSample) -> "Row":
        rest, arrays = sample.rest, sample.arrays
        return cls(
            rest.group_index,
            prompt_key(arrays),
            arrays.prompt_length,
            arrays.response_length,
            int(arrays.trained_mask().sum()),
            math.nan if rest.reward is None else rest.reward,
            rest.finish_reason == "length",
        )


@dataclass(frozen=True)
class SampleTable:
    """An array for each field. A sample's place is its position in the step, whoever holds it."""

    owner: Integers  # The rank that has the sample itself.
    group: Integers
    prompt_key: Integers  # Equal for equal prompts.
    prompt_length: Integers
    response_length: Integers
    trained_tokens: Integers
    reward: NDArray[np.float64]  # NaN where the sample has none.
    is_truncated: NDArray[np.bool_]

    @classmethod
    def of(cls, owners: Sequence[int], rows: Sequence[Row]) -> "SampleTable":
        kinds = {"reward": np.float64, "is_truncated": np.bool_}
        columns: dict[str, Any] = {
            name: np.array([row[n] for row in rows], kinds.get(name, np.int64))
            for n, name in enumerate(Row._fields)
        }
        return cls(owner=np.array(owners, np.int64), **columns)

    @classmethod
    def joined(cls, tables: Sequence["SampleTable"]) -> "SampleTable":
        return cls(*(np.concatenate([getattr(t, f.name) for t in tables]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.owner)

    def select(self, places: Sequence[int]) -> "SampleTable":
        chosen = np.asarray(places, np.int64)
        return SampleTable(*(column[chosen] for column in vars(self).values()))

    def rewards(self) -> list[float | None]:
        return [None if math.isnan(reward) else reward for reward in self.reward.tolist()]

    def mean_reward(self) -> float:
        return fmean(reward for reward in self.rewards() if reward is not None)

    def groups(self, places: Iterable[int] | None = None) -> list[list[int]]:
        """Returns these places, or else all, by group and in the order of the groups' first."""
        group_of = self.group.tolist()
        members: dict[int, list[int]] = {}
        for place in range(len(self)) if places is None else places:
            members.setdefault(group_of[place], []).append(place)
        return list(members.values())

    def group_rewards(self) -> list[list[float | None]]:
        rewards = self.rewards()
        return [[rewards[place] for place in group] for group in self.groups()]


def prompt_key(arrays: TokenArrays) -> int:
    return xxhash.xxh3_64_intdigest(arrays.tokens[: arrays.prompt_length].data) >> 1
