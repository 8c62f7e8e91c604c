"""The paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class CacheShape:
    """This rank's part of a model's KV."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def page_bytes(self) -> int:
        return 2 * self.layers * PAGE_SIZE * self.kv_heads * self.head_dim * self.dtype.itemsize


class KVCache:
    def __init__(self, shape: CacheShape, pages: int, device: torch.device) -> None:
        size = (pages, PAGE_SIZE, shape.kv_heads, shape.head_dim)
        # Zeros, since a masked slot still takes part in a product and must not hold a NaN.
        self.keys, self.values = (
            [torch.zeros(size, dtype=shape.dtype, device=device) for _ in range(shape.layers)]
            for _ in range(2)
        )

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """A slot is a page's number times the page size, plus the place in that page."""
        self.keys[layer].flatten(0, 1).index_copy_(0, slots, key)
        self.values[layer].flatten(0, 1).index_copy_(0, slots, value)
