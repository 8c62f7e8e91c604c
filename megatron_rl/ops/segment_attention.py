"""Causal attention over packed segments, each of which may continue a shared prefix."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.ops.native import has_kernels, launch
from megatron_rl.ops.varlen_attention import Runs, varlen_attention

VECTOR_LANES = 16


class Segment(NamedTuple):
    """A run of tokens. `prefix` is the place of an earlier, prefixless one that it sees."""

    length: int
    prefix: int | None = None


def segment_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment]
) -> Tensor:
    """`query` and the result are [tokens, heads, dim]; `key` and `value` may have fewer heads."""
    if has_kernels(query) and query.shape[-1] % VECTOR_LANES == 0:
        return _SegmentAttention.apply(query, key, value, segments)
    return segment_attention_reference(query, key, value, segments)


def segment_attention_reference(
    query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment]
) -> Tensor:
    return varlen_attention(query, key, value, _whole_runs(tuple(segments), query.device))


def visible_keys(
    segments: Sequence[Segment], spans: Iterable[range]
) -> Iterator[tuple[int, np.ndarray]]:
    """For each segment's part in each span of tokens: its length, and the places that it sees."""
    starts = [0, *accumulate(segment.length for segment in segments)]
    for span in spans:
        for (_, prefix), (start, end) in zip(segments, pairwise(starts), strict=True):
            first, stop = max(start, span.start), min(end, span.stop)
            if first < stop:
                shared = (0, 0) if prefix is None else (starts[prefix], starts[prefix + 1])
                yield stop - first, np.concatenate([np.arange(*shared), np.arange(start, stop)])


@lru_cache(maxsize=32)  # Every layer asks for the same.
def _whole_runs(segments: tuple[Segment, ...], device: torch.device) -> Runs:
    everything = range(sum(segment.length for segment in segments))
    lengths, keys = zip(*visible_keys(segments, [everything]), strict=True)
    return Runs.of(lengths, keys, device)


class _SegmentAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment]
    ) -> Tensor:
        inputs = [tensor.contiguous() for tensor in (query, key, value)]
        starts = [0, *accumulate(segment.length for segment in segments)]
        if starts.pop() != len(query):
            raise ValueError(f"the segments do not cover the {len(query)} tokens")
        table = torch.tensor(
            [
                (start, length, -1 if prefix is None else prefix)
                for start, (length, prefix) in zip(starts, segments, strict=True)
            ]
        )
        _, heads, dim = query.shape
        ctx.sizes = (len(table), key.shape[1], heads // key.shape[1], dim)
        out = torch.empty_like(inputs[0])
        log_totals = query.new_empty(query.shape[:2], dtype=torch.float32)
        launch("segment_attention", *inputs, out, None, None, None, log_totals, table, *ctx.sizes)
        ctx.save_for_backward(*inputs, log_totals, table)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, log_totals, table = ctx.saved_tensors
        grads = [torch.empty_like(tensor) for tensor in inputs]
        tensors = (*inputs, d_out.contiguous(), *grads, log_totals, table)
        launch("segment_attention", *tensors, *ctx.sizes)
        return *grads, None
