"""The two kinds of forward pass in generation, as flat tensors."""

from dataclasses import dataclass
from itertools import chain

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
        longest = max(stop - start for _, start, stop in chunks)
        return cls(ids, places, Spans(pages_of, rows, longest), cache)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        pages = self.cache.layers[layer]
        return self.cache.attention.prefill(query, key, value, pages, self.spans, scale)


def decode_inputs(sequences: list[Sequence], rows: int) -> np.ndarray:
    """Returns all that a step needs from the host, as int32 with `rows` rows, for a single copy.

    Rows past the sequences are padding, which has the spare slot.
    """
    inputs = np.zeros((rows, _COLUMNS), dtype=np.int32)
    inputs[:, FIRST], inputs[:, COUNT] = np.arange(rows), 1
    facts = [
        (s.slot, len(s.prefix.tokens), s.cached - 1, _next_input(s), s.prefix.number)
        for s in sequences
    ]
    known = np.fromiter(chain.from_iterable(facts), np.int64).reshape(-1, 5)
    used, places = inputs[: len(known)], np.arange(len(known))
    used[:, [SLOT, SHARED, CACHED, _TOKEN]] = known[:, :4]
    starts_group = np.diff(known[:, 4], prepend=-1) != 0
    used[:, SIBLINGS] = places - np.maximum.accumulate(places * starts_group)
    streams = np.fromiter([sequence.noise_stream for sequence in sequences], np.uint64)
    used[:, _KEYS] = keys_at(streams, used[:, CACHED])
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
            spans=Spans(cache.table[:, :width], inputs[:, :SPAN_COLUMNS].contiguous(), 1),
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


def _next_input(sequence: Sequence) -> int:
    if sequence.in_flight > 1:
        return _STILL_IN_FLIGHT
    return sequence.response[-1] if sequence.response else sequence.last_prompt_token
