"""The two kinds of forward pass in generation, as flat tensors."""

import struct
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.sampler import keys_at
from megatron_rl.engine.scheduler import Chunk
from megatron_rl.engine.sequences import Prefix, Sequence
from megatron_rl.ops.pages import CACHED, COUNT, FIRST, SHARED, SIBLINGS, SLOT, SPAN_COLUMNS, Spans
from megatron_rl.runtime.device import to_device

# A decode step's inputs have a row a sequence: its span, and then these columns.
_TOKEN, _KEYS, _COLUMNS = SPAN_COLUMNS, slice(SPAN_COLUMNS + 1, None), SPAN_COLUMNS + 3
_STILL_IN_FLIGHT = -1
_pack_facts = struct.Struct("=5qQ").pack


@dataclass(frozen=True)
class PrefillBatch:
    tokens: Tensor
    positions: Tensor
    spans: Spans
    cache: KVCache

    @classmethod
    def of(cls, chunks: list[Chunk], cache: KVCache) -> "PrefillBatch":
        """It has a page table of its own, since a prefix has no row in the cache's."""
        tokens: list[int] = []
        spans, tables, positions = [], [], []
        for row, (owner, start, stop) in enumerate(chunks):
            shared = 0 if isinstance(owner, Prefix) else len(owner.prefix.tokens)
            spans.append((row, shared, start, len(tokens), stop - start, 0))
            positions.append(shared + np.arange(start, stop))
            if isinstance(owner, Prefix):
                tokens += owner.tokens[start:stop]
                tables.append(owner.pages)
            else:
                tokens += owner.inputs(start, stop)
                tables.append(owner.prefix.pages + owner.pages)
        table = np.zeros((len(tables), max(map(len, tables))), dtype=np.int32)
        for entries, pages in zip(table, tables, strict=True):
            entries[: len(pages)] = pages
        arrays = (np.array(tokens), np.concatenate(positions), table, np.array(spans, np.int32))
        ids, places, pages_of, rows = (to_device(array, cache.device) for array in arrays)
        return cls(ids, places, Spans(pages_of, rows), cache)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        pages = self.cache.layers[layer]
        return self.cache.attention.prefill(query, key, value, pages, self.spans, scale)


def decode_inputs(sequences: list[Sequence], rows: int) -> np.ndarray:
    """Returns all that a step needs from the host, as int32 with `rows` rows, for a single copy.

    The sequences are in the order of their prefixes' numbers. Rows past them are padding, which has
    the spare slot.
    """
    inputs = np.zeros((rows, _COLUMNS), dtype=np.int32)
    inputs[:, FIRST], inputs[:, COUNT] = np.arange(rows), 1
    # numpy takes bytes several times as fast as it takes Python's numbers.
    records = [
        _pack_facts(
            s.slot,
            len(s.prefix.tokens),
            s.cached - 1,
            _STILL_IN_FLIGHT if s.in_flight > 1 else (s.response or s.first_input)[-1],
            s.prefix.number,
            s.noise_stream,
        )
        for s in sequences
    ]
    facts = np.frombuffer(b"".join(records), np.int64).reshape(-1, 6).T
    used, groups, streams = inputs[: len(sequences)].T, facts[4], facts[5].view(np.uint64)
    used[SLOT], used[SHARED], used[CACHED], used[_TOKEN] = facts[:4]
    used[SIBLINGS] = used[FIRST] - groups.searchsorted(groups)
    used[_KEYS] = keys_at(streams, facts[2]).T
    return inputs


def table_width(inputs: np.ndarray, cache: KVCache) -> int:
    """Returns how many columns of the page table the step gets. Each width needs its own graph."""
    if cache.is_read_in_place:
        return cache.table.shape[1]
    longest = int((inputs[:, SHARED] + inputs[:, CACHED]).max())
    return min(bucket(longest // cache.page_size + 2, 4), cache.table.shape[1])


@dataclass(frozen=True)
class DecodeBatch:
    """Built on the device, inside the graph."""

    tokens: Tensor
    positions: Tensor
    spans: Spans
    keys: Tensor  # Of the sampling noise.
    slots: Tensor
    cache: KVCache

    @classmethod
    def of(cls, inputs: Tensor, cache: KVCache, width: int) -> "DecodeBatch":
        slots, given = inputs[:, SLOT].long(), inputs[:, _TOKEN].long()
        return cls(
            tokens=torch.where(given == _STILL_IN_FLIGHT, cache.last_drawn[slots], given),
            positions=inputs[:, SHARED] + inputs[:, CACHED],
            spans=Spans(cache.table[:, :width], inputs[:, :SPAN_COLUMNS].contiguous()),
            keys=inputs[:, _KEYS].contiguous(),
            slots=slots,
            cache=cache,
        )

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        pages = self.cache.layers[layer]
        return self.cache.attention.decode(query, key, value, pages, self.spans, scale)

    def remember(self, tokens: Tensor) -> None:
        """Leaves the drawn tokens on the device, so the next step need not wait for the host."""
        self.cache.last_drawn[self.slots] = tokens.long()


def bucket(size: int, step: int = 8) -> int:
    """Rounds up to a power of two up to `step`, and from there to one of four sizes an octave."""
    power = 1 << (size - 1).bit_length()
    step = max(min(step, power), power // 8)
    return -(-size // step) * step
