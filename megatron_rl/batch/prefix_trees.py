"""Lays samples out as trees, in which the tokens that they begin with are there once."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.image_tokens import alike_up_to
from megatron_rl.ops.segment_attention import Segment
from megatron_rl.record import Record

_FEWEST_SHARED = 32  # Beyond a common prompt. A further segment would cost more than fewer tokens.


class SamplePart(NamedTuple):
    """A sample's own inputs. Those before `start` are the previous sample's."""

    sample: int
    start: int
    stop: int


def shared_lengths(batch: TokenBatch, columns: Iterable[str], *, only_prompts: bool) -> np.ndarray:
    """Returns how many inputs each sample has in common with the one before it.

    The model reads these `columns`, so beyond a common prompt they must be equal too.
    """
    shared = np.zeros(len(batch), np.int64)
    for place, (before, own) in enumerate(pairwise(batch.records), 1):
        same = _same_length(before.tokens, own.tokens)
        same = min(same, alike_up_to(own.tokens, own.images, before.images))
        is_same_prompt = same >= own.prompt_length == before.prompt_length
        prompt = max(own.prompt_length - 1, 0) * is_same_prompt
        if only_prompts or same < prompt + _FEWEST_SHARED:
            shared[place] = prompt
        else:
            shared[place] = max(prompt, min(same, _same_inputs(before, own, columns)))
    return shared


def _same_inputs(first: Record, second: Record, columns: Iterable[str]) -> int:
    most = min(len(first.tokens), len(second.tokens)) - 1
    for name in columns:
        if name in first.columns or name in second.columns:
            pair = (record.columns.get(name, np.empty(0)) for record in (first, second))
            most = min(most, _same_length(*pair))
    return most


def _same_length(first: np.ndarray, second: np.ndarray) -> int:
    if not (length := min(len(first), len(second))):
        return 0
    differs = (first[:length] != second[:length]).reshape(length, -1).any(axis=1)
    return int(differs.argmax()) if differs.any() else length


def lay_out(
    batch: TokenBatch, members: range, shared: np.ndarray
) -> tuple[list[Segment], list[SamplePart]]:
    """A part is cut into segments wherever a later sample leaves it."""
    parts, path = _parts(batch, members, shared), list[SamplePart]()
    cuts = {part: {part.start, part.stop} for part in parts}
    parents: dict[SamplePart, SamplePart] = {}
    for part in parts:
        while path and path[-1].start >= part.start:
            path.pop()
        if path:
            parents[part] = path[-1]
            cuts[path[-1]].add(part.start)
        else:
            cuts[part].add(batch.records[part.sample].prompt_length - 1)
        path.append(part)
    segments: list[Segment] = []
    ending_at: dict[tuple[SamplePart | None, int], int] = {}
    for part in parts:
        prefix = ending_at.get((parents.get(part), part.start))
        for start, stop in pairwise(sorted(cuts[part])):
            segments.append(Segment(stop - start, prefix))
            prefix = ending_at[part, stop] = len(segments) - 1
    return segments, parts


def _parts(batch: TokenBatch, members: range, shared: np.ndarray) -> list[SamplePart]:
    """A sample ends with the input that predicts its last trained token."""
    parts, common = [], 0
    for sample in members:
        record, common = batch.records[sample], min(common, int(shared[sample]))
        if len(trained := np.flatnonzero(record.trained_mask())):
            stop = record.prompt_length + int(trained[-1])
            parts.append(SamplePart(sample, min(common, stop), stop))
            common = stop
    return parts
