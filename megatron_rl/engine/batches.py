"""A forward pass of generation as flat tensors: prefill chunks, decoding rows, or both."""

import struct
from collections.abc import Sequence as Several
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from megatron_rl.engine.blocks import Reuse
from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.capacity import STATES
from megatron_rl.engine.sampler import keys_at
from megatron_rl.engine.scheduler import Chunk
from megatron_rl.engine.sequences import Prefix, Sequence
from megatron_rl.image_tokens import BatchImages
from megatron_rl.ops import gated_delta
from megatron_rl.ops.delta_states import NO_STATE, DeltaInputs, StateRun
from megatron_rl.ops.invariant_linear import is_batch_invariant
from megatron_rl.ops.pages import CACHED, COUNT, FIRST, SHARED, SIBLINGS, SLOT, SPAN_COLUMNS, Spans
from megatron_rl.ops.varlen_attention import Softmax
from megatron_rl.runtime.device import to_device

# A decode step's inputs have a row a sequence: its span, and then these columns.
_TOKEN, _POSITION = SPAN_COLUMNS, SPAN_COLUMNS + 1
_KEYS, _COLUMNS = slice(SPAN_COLUMNS + 2, None), SPAN_COLUMNS + 4
_STILL_IN_FLIGHT = -1
_DECODED_AT_ONCE = 256  # Decoding's attention takes memory for each row.
_pack_facts = struct.Struct("=6qQ").pack


@dataclass(frozen=True)
class PrefillBatch:
    is_cached: ClassVar[bool] = True

    chunks: list[Chunk]
    tokens: Tensor
    positions: Tensor
    spans: dict[int, Spans]  # By kind of page.
    runs: list[StateRun]
    waves: list[gated_delta.Wave]  # The runs again, if they take decoding's kernel.
    decoded: list[tuple[Tensor, Tensor]]  # Tokens that take decoding's attention, and their spans.
    cache: KVCache
    reuses: Several[Reuse] = ()  # Their copies were made just before it.
    images: BatchImages | None = None

    @classmethod
    def of(cls, chunks: list[Chunk], cache: KVCache, reuses: Several[Reuse] = ()) -> "PrefillBatch":
        """It has page tables of its own, since a prefix has no row in the cache's."""
        tokens: list[int] = []
        spans, positions = list[tuple[int, ...]](), []
        for row, (owner, start, stop) in enumerate(chunks):
            shared = 0 if isinstance(owner, Prefix) else len(owner.prefix.tokens)
            spans.append((row, shared, start, len(tokens), stop - start, 0))
            positions.append(shared + np.arange(start, stop))
            if isinstance(owner, Prefix):
                tokens += owner.tokens[start:stop]
            else:
                tokens += owner.inputs(start, stop)
        arrays = (np.array(tokens), np.concatenate(positions), np.array(spans, np.int32))
        ids, places, rows = (to_device(array, cache.device) for array in arrays)
        by_kind = {
            kind: Spans(to_device(_table_of(chunks, kind), cache.device), rows)
            for kind in {*cache.kinds} - {STATES}
        }
        runs = [_state_run(chunk) for chunk in chunks] if STATES in cache.kinds else []
        waves = gated_delta.waves_of(runs, cache.device) if runs and is_batch_invariant() else []
        is_needed = is_batch_invariant() and not cache.attention.DECODES_AS_IT_PREFILLS
        decoded = _decoded_tokens(chunks, spans, cache.device) if is_needed else []
        images = _images_of(chunks, spans, len(tokens))
        return cls(chunks, ids, places, by_kind, runs, waves, decoded, cache, reuses, images)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> Tensor:
        pages, spans = self.cache.pages_of(layer), self.spans[self.cache.kinds[layer]]
        kernels = self.cache.attention
        out = kernels.prefill(query, key, value, pages, spans, *softmax)
        for places, rows in self.decoded:
            q, k, v = (tensor.index_select(0, places) for tensor in (query, key, value))
            again = kernels.decode(q, k, v, pages, Spans(spans.table, rows), *softmax)
            out.index_copy_(0, places, again)
        return out

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        states = self.cache.states_of(layer)
        if self.waves:
            return gated_delta.token_by_token(inputs, states, self.waves)
        return gated_delta.prefill(inputs, states, self.runs)


def _images_of(chunks: list[Chunk], spans: list[tuple[int, ...]], rows: int) -> BatchImages | None:
    if not any(chunk.owner.images for chunk in chunks):
        return None
    images = BatchImages(rows)
    for (owner, start, stop), span in zip(chunks, spans, strict=True):
        if isinstance(owner, Prefix):
            tokens = list(owner.tokens)
        else:
            tokens = [*owner.prefix.tokens, *owner.inputs(0, stop)]
        images.add(span[FIRST], tokens, owner.images, span[SHARED] + start, span[SHARED] + stop)
    return images


def _decoded_tokens(
    chunks: list[Chunk], spans: list[tuple[int, ...]], device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    """Finds recomputed tokens that were first decoded, which must take decoding's kernel again."""
    found = [
        (span[SLOT], span[SHARED], place, span[FIRST] + place - start, 1, 0)
        for (owner, start, stop), span in zip(chunks, spans, strict=True)
        if isinstance(owner, Sequence)
        for place in filter(owner.is_decoded, range(start, stop))
    ]
    groups = []
    for first in range(0, len(found), _DECODED_AT_ONCE):
        rows = np.array(found[first : first + _DECODED_AT_ONCE], np.int32)
        places, rows[:, FIRST] = rows[:, FIRST].astype(np.int64), np.arange(len(rows))
        groups.append((to_device(places, device), to_device(rows, device)))
    return groups


def _row_of(owner: Prefix | Sequence, kind: int) -> list[int]:
    shared = [] if isinstance(owner, Prefix) else owner.prefix.blocks[kind]
    return shared + owner.blocks[kind]


def _table_of(chunks: list[Chunk], kind: int) -> np.ndarray:
    rows = [_row_of(chunk.owner, kind) for chunk in chunks]
    table = np.zeros((len(rows), max(map(len, rows))), dtype=np.int32)
    for entries, pages in zip(table, rows, strict=True):
        entries[: len(pages)] = pages
    return table


def _state_run(chunk: Chunk) -> StateRun:
    """A sequence's first token starts from its prefix's state, and a prefix's from no state."""
    *_, before, own = NO_STATE, *_row_of(chunk.owner, STATES)
    return StateRun(chunk.stop - chunk.start, own if chunk.start else before, own)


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
            s.shift,
            s.noise_stream,
        )
        for s in sequences
    ]
    facts = np.frombuffer(b"".join(records), np.int64).reshape(-1, 7).T
    used, groups, streams = inputs[: len(sequences)].T, facts[4], facts[6].view(np.uint64)
    used[SLOT], used[SHARED], used[CACHED], used[_TOKEN] = facts[:4]
    used[_POSITION] = facts[1] + facts[2] + facts[5]
    used[SIBLINGS] = used[FIRST] - groups.searchsorted(groups)
    used[_KEYS] = keys_at(streams, facts[2]).T
    return inputs


def table_width(inputs: np.ndarray, cache: KVCache) -> int:
    """Returns how many columns of the page tables the step gets. Each width needs its own graph."""
    if not cache.copies_pages:
        return cache.width
    longest = int((inputs[:, SHARED] + inputs[:, CACHED]).max())
    return min(bucket(longest // cache.page_size + 2, 4), cache.width)


@dataclass(frozen=True)
class DecodeBatch:
    """Built on the device, inside the graph."""

    is_cached: ClassVar[bool] = True
    images: ClassVar[None] = None  # Its positions are shifted already.

    tokens: Tensor
    positions: Tensor
    spans: dict[int, Spans]  # By kind of page.
    states: tuple[Tensor, ...]  # The sources and the targets, if the stage has recurrent layers.
    keys: Tensor  # Of the sampling noise.
    slots: Tensor
    cache: KVCache

    @classmethod
    def of(cls, inputs: Tensor, cache: KVCache, width: int) -> "DecodeBatch":
        slots, given = inputs[:, SLOT].long(), inputs[:, _TOKEN].long()
        rows = inputs[:, :SPAN_COLUMNS].contiguous()
        return cls(
            tokens=torch.where(given == _STILL_IN_FLIGHT, cache.last_drawn[slots], given),
            positions=inputs[:, _POSITION],
            spans={k: Spans(cache.tables[k, :, :width], rows) for k in {*cache.kinds} - {STATES}},
            states=_states_of(rows, slots, cache.tables[STATES]) if STATES in cache.kinds else (),
            keys=inputs[:, _KEYS].contiguous(),
            slots=slots,
            cache=cache,
        )

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> Tensor:
        pages, spans = self.cache.pages_of(layer), self.spans[self.cache.kinds[layer]]
        return self.cache.attention.decode(query, key, value, pages, spans, *softmax)

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        sources, targets = self.states
        return gated_delta.decode(inputs, self.cache.states_of(layer), sources, targets)

    def remember(self, tokens: Tensor) -> None:
        """Leaves the drawn tokens on the device, so the next step need not wait for the host."""
        self.cache.last_drawn[self.slots] = tokens.long()


class MixedBatch:
    """Decoding rows, and after them prefill chunks.

    In each layer the chunks go first. So the cache sees what it would of two batches in a row, and
    a row may go on from a chunk of the same pass.
    """

    is_cached = True

    def __init__(self, decode: DecodeBatch, prefill: PrefillBatch) -> None:
        self._decode, self._prefill = decode, prefill
        self._rows, self._chunks = slice(len(decode.tokens)), slice(len(decode.tokens), None)
        self.tokens = torch.cat([decode.tokens, prefill.tokens])
        self.positions = torch.cat([decode.positions, prefill.positions])
        self.images = prefill.images and prefill.images.after(len(decode.tokens))

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> Tensor:
        of_chunks, of_rows = (
            batch.attend(layer, query[own], key[own], value[own], softmax)
            for batch, own in ((self._prefill, self._chunks), (self._decode, self._rows))
        )
        return torch.cat([of_rows, of_chunks])

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        of_chunks = self._prefill.recur(layer, inputs.of_tokens(self._chunks))
        return torch.cat([self._decode.recur(layer, inputs.of_tokens(self._rows)), of_chunks])


def _states_of(rows: Tensor, slots: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's source and target, by the rule of `_state_run`."""
    has_prefix = rows[:, SHARED] > 0
    own = table[slots, has_prefix.long()]
    before = table[slots, 0].masked_fill(~has_prefix, NO_STATE)
    return torch.where(rows[:, CACHED] > 0, own, before), own


def bucket(size: int, step: int = 8) -> int:
    """Rounds up to a power of two up to `step`, and from there to one of four sizes an octave."""
    power = 1 << (size - 1).bit_length()
    step = max(min(step, power), power // 8)
    return -(-size // step) * step
