"""The two kinds of forward pass in generation, as flat tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from megatron_rl.engine.cache import PAGE_SIZE, KVCache, pages_for
from megatron_rl.engine.sequences import Prefix, Rollout
from megatron_rl.ops.paged_attention import paged_attention
from megatron_rl.ops.segment_attention import Segment, segment_attention


@dataclass(frozen=True)
class PrefillBatch:
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    segments: list[Segment]
    cache: KVCache

    @classmethod
    def of(cls, prefixes: Sequence[Prefix], cache: KVCache) -> "PrefillBatch":
        tokens, positions, slots = [], [], []
        for prefix in prefixes:
            places = np.arange(len(prefix.tokens))
            tokens.append(np.array(prefix.tokens))
            positions.append(places)
            slots.append(
                np.array(prefix.pages)[places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
            )
        return cls(
            tokens=_beside(cache, np.concatenate(tokens)),
            positions=_beside(cache, np.concatenate(positions)),
            slots=_beside(cache, np.concatenate(slots)),
            segments=[Segment(len(prefix.tokens)) for prefix in prefixes],
            cache=cache,
        )

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.cache.write(layer, self.slots, key, value)
        return segment_attention(query, key, value, self.segments)


@dataclass(frozen=True)
class DecodeBatch:
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    pages: Tensor
    fills: Tensor
    cache: KVCache

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], cache: KVCache) -> "DecodeBatch":
        shared = np.array([len(rollout.prefix.tokens) for rollout in rollouts])
        drawn = np.array([len(rollout.tokens) for rollout in rollouts])
        tables = [
            [*(rollout.prefix.pages or ()), *rollout.pages[: pages_for(len(rollout.tokens) + 1)]]
            for rollout in rollouts
        ]
        pages = np.zeros((len(rollouts), max(map(len, tables))), dtype=np.int32)
        for row, table in zip(pages, tables, strict=True):
            row[: len(table)] = table

        starts = np.arange(pages.shape[1]) * PAGE_SIZE
        own_start = (-(-shared // PAGE_SIZE) * PAGE_SIZE)[:, None]
        ends = np.where(starts < own_start, shared[:, None], own_start + drawn[:, None] + 1)
        last_pages = np.array([table[-1] for table in tables])
        return cls(
            tokens=_beside(cache, [rollout.next_input for rollout in rollouts]),
            positions=_beside(cache, shared + drawn),
            slots=_beside(cache, last_pages * PAGE_SIZE + drawn % PAGE_SIZE),
            pages=_beside(cache, pages),
            fills=_beside(cache, np.clip(ends - starts, 0, PAGE_SIZE).astype(np.int32)),
            cache=cache,
        )

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.cache.write(layer, self.slots, key, value)
        keys, values = self.cache.keys[layer], self.cache.values[layer]
        return paged_attention(query, keys, values, self.pages, self.fills)


def _beside(cache: KVCache, values: ArrayLike) -> Tensor:
    return torch.as_tensor(values, device=cache.keys[0].device)
