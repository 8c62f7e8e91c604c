"""A few numbers for each sample of a step. Every rank has them all."""

import math
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from statistics import fmean

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatron_rl.image_tokens import images_within
from megatron_rl.record import WEIGHT_VERSIONS, Record
from megatron_rl.samples import has_failed, is_unscorable
from megatron_rl.util.text import commonest

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class SampleTable:
    """An array for each field. A sample's place is its position in the step, whoever holds it."""

    owner: Integers  # The rank that has the sample itself.
    group: Integers
    task: NDArray[np.object_]
    prompt_key: Integers  # Equal for equal prompts.
    prompt_length: Integers
    response_length: Integers  # All that follows the prompt, an episode's later segments too.
    sampled_length: Integers
    trained_tokens: Integers
    reward: NDArray[np.float64]  # NaN where the sample has none.
    reward_terms: NDArray[np.object_]
    is_truncated: NDArray[np.bool_]
    has_failed: NDArray[np.bool_]  # It got the failure reward, and counts against the model.
    is_unscorable: NDArray[np.bool_]
    failure: NDArray[np.object_]  # The cause of either, or None.
    # Of the weights that sampled its trained tokens. The first two are -1 if none is known.
    oldest_version: Integers
    newest_version: Integers
    version_sum: Integers
    versioned_tokens: Integers

    @classmethod
    def of(cls, records: Collection[Record], owner: int) -> "SampleTable":
        infos, segments = [one.info for one in records], [(one, *one.later) for one in records]
        lengths = np.array([sum(len(s.tokens) for s in own) for own in segments], np.int64)
        trained = [sum(s.trained_mask().sum() for s in own) for own in segments]
        prompt_length = np.array([one.prompt_length for one in records], np.int64)
        versions = np.array(list(map(_version_summary, segments)), np.int64).reshape(-1, 4)
        return cls(
            owner=np.full(len(records), owner, np.int64),
            group=np.array([info.group_index for info in infos], np.int64),
            task=np.array([sys.intern(info.task) for info in infos], np.object_),
            prompt_key=np.array([prompt_key(one) for one in records], np.int64),
            prompt_length=prompt_length,
            response_length=lengths - prompt_length,
            sampled_length=np.array([one.sampled_length for one in records], np.int64),
            trained_tokens=np.array(trained, np.int64),
            reward=np.array([info.reward for info in infos], np.float64),
            reward_terms=np.fromiter((info.reward_terms for info in infos), np.object_, len(infos)),
            is_truncated=np.array([info.finish_reason == "length" for info in infos], np.bool_),
            has_failed=np.array([has_failed(info) for info in infos], np.bool_),
            is_unscorable=np.array([is_unscorable(info) for info in infos], np.bool_),
            failure=np.array([info.failure for info in infos], np.object_),
            oldest_version=versions[:, 0],
            newest_version=versions[:, 1],
            version_sum=versions[:, 2],
            versioned_tokens=versions[:, 3],
        )

    @classmethod
    def joined(cls, tables: Sequence["SampleTable"]) -> "SampleTable":
        return cls(*(np.concatenate([getattr(t, f.name) for t in tables]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.owner)

    def select(self, places: Sequence[int]) -> "SampleTable":
        chosen = np.asarray(places, np.int64)
        return SampleTable(*(column[chosen] for column in vars(self).values()))

    def named_tasks(self) -> dict[str, "SampleTable"]:
        names = sorted(filter(None, set(self.task.tolist())))
        return {name: self.select(np.flatnonzero(self.task == name).tolist()) for name in names}

    def rewards(self) -> list[float | None]:
        return [None if math.isnan(reward) else reward for reward in self.reward.tolist()]

    def mean_reward(self) -> float:
        return fmean(reward for reward in self.rewards() if reward is not None)

    def version_range(self) -> tuple[int, int] | None:
        """Returns the oldest and the newest version of any trained token, if one is known."""
        if not (is_known := self.versioned_tokens > 0).any():
            return None
        return int(self.oldest_version[is_known].min()), int(self.newest_version.max())

    def commonest_failure(self) -> str | None:
        causes = list(filter(None, self.failure.tolist()))
        return commonest(causes) if causes else None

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


def prompt_key(record: Record) -> int:
    digest = xxhash.xxh3_64(record.prompt.data)
    for image in images_within(record.prompt, record.images):
        digest.update(image.digest.encode())
    return digest.intdigest() >> 1


def _version_summary(segments: Sequence[Record]) -> tuple[int, int, int, int]:
    parts = [
        s.response_column(WEIGHT_VERSIONS)[s.trained_mask()]
        for s in segments
        if WEIGHT_VERSIONS in s.columns
    ]
    versions = np.concatenate([np.empty(0, np.int64), *parts])
    if not len(known := versions[versions >= 0]):
        return -1, -1, 0, 0
    return known.min(), known.max(), known.sum(), len(known)
