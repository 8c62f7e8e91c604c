"""The paged KV cache."""

from dataclasses import dataclass

import torch

from megatron_rl.ops.paged_attention import PAGE_SIZE, allocate_pages, reads_in_place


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
        self.device = device
        self.spare_page = pages
        self.layers = [
            allocate_pages(pages + 1, shape.kv_heads, shape.head_dim, shape.dtype, device)
            for _ in range(shape.layers)
        ]
        # Page tables up to this wide all cost the same, and so need only one graph.
        self.free_width = 128 if reads_in_place(self.layers[0][0]) else 1
