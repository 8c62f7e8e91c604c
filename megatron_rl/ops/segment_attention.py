"""Causal attention over packed segments, each of which may continue a shared prefix."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.ops.selector import kernels_for
from megatron_rl.ops.varlen_attention import Runs, varlen_attention


class Segment(NamedTuple):
    """A run of tokens. `prefix` is the place of an earlier, prefixless one that it sees."""

    length: int
    prefix: int | None = None


def segment_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Sequence[Segment],
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`query` and the result are [tokens, heads, dim]; `key` and `value` may have fewer heads.

    With a `window`, a query sees only so many positions, its own included, counted on into its
    prefix. Each of `sinks` [heads] is one more logit in its head's softmax, and has no value.
    """
    kernels = kernels_for("segment_attention", query, head_size=query.shape[-1])
    attend = kernels.segment_attention if kernels else segment_attention_reference
    return attend(query, key, value, segments, scale, window, sinks)


def segment_attention_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Sequence[Segment],
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    runs = _whole_runs(tuple(segments), query.device)
    return varlen_attention(query, key, value, runs, scale, window, sinks)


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
