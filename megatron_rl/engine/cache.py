"""The paged KV cache, and the tables that go with it on the device."""

from dataclasses import dataclass

import numpy as np
import torch

from megatron_rl.ops.paged_attention import REFERENCE, paged_attention_for
from megatron_rl.ops.pages import LayerPages
from megatron_rl.runtime.device import release_cached_memory, to_device


@dataclass(frozen=True)
class CacheShape:
    """This rank's part of a model's KV."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype


class KVCache:
    """The pages exist from `allocate` to `free`. The tables stay, so graphs can point to them."""

    def __init__(self, shape: CacheShape, slots: int, device: torch.device) -> None:
        self.device = device
        self.attention = paged_attention_for(device, shape.dtype, shape.head_dim)
        self.page_size = self.attention.PAGE_SIZE
        token_bytes = 2 * shape.layers * shape.kv_heads * shape.head_dim * shape.dtype.itemsize
        self.page_bytes = self.page_size * token_bytes
        self.layers: list[LayerPages] = []
        # Slot 0 and page 0 are for the rows that only pad a batch.
        self.table = torch.zeros(slots + 1, 1, dtype=torch.int32, device=device)
        self.last_drawn = torch.zeros(slots + 1, dtype=torch.int64, device=device)
        self._addresses = torch.zeros(shape.layers, 2, dtype=torch.int64, device=device)
        self._shape = shape

    @property
    def is_read_in_place(self) -> bool:
        """The reference copies pages at the table's whole width, and knows them as tensors."""
        return self.attention is not REFERENCE

    def allocate(self, pages: int) -> None:
        shape = self._shape
        sizes = (pages + 1, shape.kv_heads, shape.head_dim, shape.dtype, self.device)
        self.layers = [LayerPages(*self.attention.allocate(*sizes), a) for a in self._addresses]
        found = [(layer.keys.data_ptr(), layer.values.data_ptr()) for layer in self.layers]
        self._addresses.copy_(torch.tensor(found))

    def free(self) -> None:
        if self.layers:
            self.layers = []
            self._addresses.zero_()
            release_cached_memory(self.device)

    def widen_table(self, columns: int) -> None:
        """Makes room for a sequence of so many pages. A wider table needs new graphs."""
        if columns > self.table.shape[1]:
            more = (1 << (columns - 1).bit_length()) - self.table.shape[1]
            self.table = torch.nn.functional.pad(self.table, (0, more))

    def update_table(self, updates: list[tuple[int, int, int]]) -> None:
        """Takes slots, columns and pages. Of two for the same entry, the later one holds."""
        width = self.table.shape[1]
        if latest := {slot * width + column: page for slot, column, page in updates}:
            places, pages = to_device(np.array([[*latest], [*latest.values()]]), self.device)
            self.table.view(-1)[places] = pages.int()
