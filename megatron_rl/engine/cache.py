"""The pages and states of a stage's layers, and the tables that go with them on the device."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from megatron_rl.engine.capacity import (
    KINDS,
    SIZE_FLAG,
    STATES,
    Blocks,
    Footprint,
    KeysAndValues,
    Latents,
    LayerShape,
    RankMemory,
    kind_of,
)
from megatron_rl.errors import RunError
from megatron_rl.ops import gated_delta
from megatron_rl.ops.delta_states import DeltaShape, LayerStates
from megatron_rl.ops.mixed_attention import MixedAttention
from megatron_rl.ops.paged_attention import REFERENCE, PagedAttention, paged_attention_for
from megatron_rl.ops.pages import LayerPages
from megatron_rl.runtime.device import release_cached_memory, to_device

# A kind of block, a slot, a column and a block.
TableUpdate = tuple[int, int, int, int]


class KVCache:
    """The blocks exist from `allocate` to `free`. The tables stay, so graphs can point to them.

    Each kind of block has a table. A slot's row lists its prefix's blocks, and then its own.
    """

    def __init__(
        self,
        shapes: Sequence[LayerShape],
        dtype: torch.dtype,
        slots: int,
        device: torch.device,
        stage: slice = slice(None),
    ) -> None:
        """`shapes` are of all the model's layers, of which this rank has those in `stage`."""
        self.device = device
        self.attention = _attention_for(shapes, dtype, device)
        self.page_size = self.attention.PAGE_SIZE
        self.footprint = Footprint.of(shapes, self.page_size)
        self._shapes, self._dtype = shapes[stage], dtype
        self.kinds = [kind_of(shape) for shape in self._shapes]
        self.block_bytes = block_bytes(self._shapes, dtype, self.page_size)
        self.layers: list[LayerPages | LayerStates] = []
        # Slot 0 and block 0 are for the rows that only pad a batch.
        self.tables = torch.zeros(len(KINDS), slots + 1, 1, dtype=torch.int32, device=device)
        self.last_drawn = torch.zeros(slots + 1, dtype=torch.int64, device=device)
        self._addresses = torch.zeros(len(self._shapes), 2, dtype=torch.int64, device=device)

    @property
    def width(self) -> int:
        return self.tables.shape[2]

    @property
    def page_bytes(self) -> int:
        """The bytes of a page of tokens in all of this rank's layers that have pages."""
        return self.block_bytes.pages + self.block_bytes.window_pages

    @property
    def copies_pages(self) -> bool:
        """Whether any layer takes the torch reference, which copies all of each row's pages."""
        return self.attention is REFERENCE or isinstance(self.attention, MixedAttention)

    @property
    def is_read_in_place(self) -> bool:
        """Whether kernels find the blocks by address. The torch references hold them as tensors."""
        if STATES in self.kinds and not gated_delta.has_decode_kernel(self.device, self._dtype):
            return False
        return not self.copies_pages

    def pages_of(self, layer: int) -> LayerPages:
        pages = self.layers[layer]
        assert isinstance(pages, LayerPages), f"layer {layer} is recurrent"
        return pages

    def states_of(self, layer: int) -> LayerStates:
        states = self.layers[layer]
        assert isinstance(states, LayerStates), f"layer {layer} is not recurrent"
        return states

    def allocate(self, blocks: Blocks) -> None:
        try:
            pairs = [self._tensors(shape, blocks[kind_of(shape)] + 1) for shape in self._shapes]
        except torch.OutOfMemoryError as error:
            size = RankMemory(0, self.block_bytes).bytes_of(blocks) / 2**30
            raise RunError(
                f"the GPU has no room for a KV cache of {size:.3g} GB; give {SIZE_FLAG} less"
            ) from error
        self.layers = [
            (LayerStates if kind == STATES else LayerPages)(*pair, addresses)
            for kind, pair, addresses in zip(self.kinds, pairs, self._addresses, strict=True)
        ]
        self._addresses.copy_(torch.tensor([[t.data_ptr() for t in pair] for pair in pairs]))

    def free(self) -> None:
        if self.layers:
            self.layers = []
            self._addresses.zero_()
            release_cached_memory(self.device)

    def widen_tables(self, columns: int) -> None:
        """Makes room for a sequence of so many pages. Wider tables need new graphs."""
        if columns > self.width:
            more = (1 << (columns - 1).bit_length()) - self.width
            self.tables = torch.nn.functional.pad(self.tables, (0, more))

    def update_tables(self, updates: list[TableUpdate]) -> None:
        """If two updates are for the same entry, the later one wins."""
        _, rows, width = self.tables.shape
        if latest := {(k * rows + slot) * width + c: block for k, slot, c, block in updates}:
            places, blocks = to_device(np.array([[*latest], [*latest.values()]]), self.device)
            self.tables.view(-1)[places] = blocks.int()

    def copy_blocks(self, copies: Sequence[Mapping[int, tuple[list[int], list[int]]]]) -> None:
        """Each has the sources and the targets, by kind of block."""
        pairs = {
            kind: to_device(np.concatenate([one[kind] for one in copies], axis=1), self.device)
            for kind in sorted(set(self.kinds))
        }
        for kind, layer in zip(self.kinds, self.layers, strict=True):
            sources, targets = pairs[kind]
            for blocks in (
                (layer.keys, layer.values)
                if isinstance(layer, LayerPages)
                else (layer.matrices, layer.tails)
            ):
                blocks[targets] = blocks[sources]

    def _tensors(self, shape: LayerShape, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        if isinstance(shape, DeltaShape):
            return gated_delta.allocate(count, shape, self._dtype, self.device)
        kv_heads, dim, latent = _page_sizes(shape)
        return self.attention.allocate(count, kv_heads, dim, self._dtype, self.device, latent)


def block_bytes(shapes: Sequence[LayerShape], dtype: torch.dtype, page_size: int) -> Blocks:
    """Returns the size of a block of each kind, over all of these layers."""
    sizes = [(kind_of(shape), _bytes_in_a_layer(shape, dtype, page_size)) for shape in shapes]
    return Blocks(*(sum(size for own, size in sizes if own == kind) for kind in KINDS))


def _bytes_in_a_layer(shape: LayerShape, dtype: torch.dtype, page_size: int) -> int:
    if isinstance(shape, DeltaShape):
        matrices = shape.value_heads * shape.key_dim * shape.value_dim * torch.float32.itemsize
        return matrices + (shape.conv_width - 1) * shape.channels * dtype.itemsize
    kv_heads, dim, latent = _page_sizes(shape)
    return (1 if latent else 2) * page_size * kv_heads * dim * dtype.itemsize


def _page_sizes(shape: KeysAndValues | Latents) -> tuple[int, int, int]:
    """Returns the KV heads, the size of a key, and how much of a key is also its value."""
    if isinstance(shape, Latents):
        return 1, shape.rank + shape.rope_dim, shape.rank
    return shape.kv_heads, shape.head_dim, 0


def _attention_for(
    shapes: Sequence[LayerShape], dtype: torch.dtype, device: torch.device
) -> PagedAttention:
    heads = {_page_sizes(shape)[1:] for shape in shapes if not isinstance(shape, DeltaShape)}
    chosen = {dim: paged_attention_for(device, dtype, dim, latent) for dim, latent in heads}
    served = {dim: own for dim, own in chosen.items() if own is not REFERENCE}
    kernels = next(iter(served.values()), REFERENCE)
    return MixedAttention(kernels, served) if 0 < len(served) < len(chosen) else kernels
