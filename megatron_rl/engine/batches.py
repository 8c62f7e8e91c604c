"""The two kinds of forward pass in generation, as flat tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from megatron_rl.engine.cache import KVCache, pages_for
from megatron_rl.engine.sequences import Prefix, Rollout
from megatron_rl.ops.paged_attention import PAGE_SIZE, paged_attention
from megatron_rl.ops.segment_attention import Segment, segment_attention


@dataclass(frozen=True)
class PrefillBatch:
    tokens: Tensor
    positions: Tensor
    slots: tuple[Tensor, Tensor]  # Each token's page, and its place there.
    segments: list[Segment]
    cache: KVCache

    @classmethod
    def of(cls, prefixes: Sequence[Prefix], cache: KVCache) -> "PrefillBatch":
        positions = np.concatenate([np.arange(len(prefix.tokens)) for prefix in prefixes])
        pages = [np.repeat(p.pages or [], PAGE_SIZE)[: len(p.tokens)] for p in prefixes]
        return cls(
            tokens=_beside(cache, np.concatenate([prefix.tokens for prefix in prefixes])),
            positions=_beside(cache, positions),
            slots=(_beside(cache, np.concatenate(pages)), _beside(cache, positions % PAGE_SIZE)),
            segments=[Segment(len(prefix.tokens)) for prefix in prefixes],
            cache=cache,
        )

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.cache.layers[layer]
        keys[self.slots], values[self.slots] = key, value
        return segment_attention(query, key, value, self.segments)


@dataclass(frozen=True)
class DecodeBatch:
    tokens: Tensor
    positions: Tensor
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
        return cls(
            tokens=_beside(cache, [rollout.next_input for rollout in rollouts]),
            positions=_beside(cache, shared + drawn),
            pages=_beside(cache, pages),
            fills=_beside(cache, np.clip(ends - starts, 0, PAGE_SIZE).astype(np.int32)),
            cache=cache,
        )

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return paged_attention(
            (query, key, value), self.cache.layers[layer], self.pages, self.fills
        )


def _beside(cache: KVCache, values: ArrayLike) -> Tensor:
    return torch.as_tensor(values, device=cache.device)
