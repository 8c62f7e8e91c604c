"""The two kinds of forward pass in generation, as flat tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from megatron_rl.engine.cache import KVCache, pages_for
from megatron_rl.engine.sampler import noise_keys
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
    """Of one of a few shapes. Rows that are only padding write to the cache's spare page."""

    tokens: Tensor
    positions: Tensor
    pages: Tensor
    fills: Tensor
    keys: Tensor  # Of the sampling noise.
    cache: KVCache

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], cache: KVCache, seed: int) -> "DecodeBatch":
        tables = [
            [*(rollout.prefix.pages or ()), *rollout.pages[: pages_for(len(rollout.tokens) + 1)]]
            for rollout in rollouts
        ]
        width = max(cache.free_width, *map(len, tables))
        pages = np.full((_bucket(len(tables), 8), _bucket(width, 4)), cache.spare_page, np.int32)
        for row, table in zip(pages, tables, strict=False):
            row[: len(table)] = table

        columns = np.zeros((4, len(pages)), dtype=np.int64)
        columns.T[: len(rollouts)] = [
            (r.next_input, r.request.sample_id, len(r.prefix.tokens), len(r.tokens))
            for r in rollouts
        ]
        tokens, ids, shared, drawn = columns
        starts = np.arange(pages.shape[1]) * PAGE_SIZE
        own_start = (-(-shared // PAGE_SIZE) * PAGE_SIZE)[:, None]
        ends = np.where(starts < own_start, shared[:, None], own_start + drawn[:, None] + 1)
        return cls(
            tokens=_beside(cache, tokens),
            positions=_beside(cache, shared + drawn),
            pages=_beside(cache, pages),
            fills=_beside(cache, np.clip(ends - starts, 0, PAGE_SIZE).astype(np.int32)),
            keys=_beside(cache, noise_keys(seed, ids, drawn)),
            cache=cache,
        )

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.tokens, self.positions, self.pages, self.fills, self.keys

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return paged_attention(
            (query, key, value), self.cache.layers[layer], self.pages, self.fills
        )


def _bucket(size: int, step: int) -> int:
    """Powers of two up to `step`, and from there at least `step` apart and four to an octave."""
    power = 1 << (size - 1).bit_length()
    step = max(min(step, power), power // 8)
    return -(-size // step) * step


def _beside(cache: KVCache, values: ArrayLike) -> Tensor:
    return torch.as_tensor(values, device=cache.device)
