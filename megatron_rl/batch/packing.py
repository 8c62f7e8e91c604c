"""Balances a token batch, and packs it into flat micro-batches with each shared prompt in once."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_rl.algorithms.columns import SAMPLE_ID
from megatron_rl.batch.table import SampleTable
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.ops.delta_states import DeltaInputs
from megatron_rl.ops.gated_delta import over_segments
from megatron_rl.ops.segment_attention import Segment, segment_attention
from megatron_rl.ops.varlen_attention import Softmax
from megatron_rl.runtime.device import to_device

_CPU_TOKENS, _GPU_TOKENS = 2048, 4096  # In a micro-batch. On a CPU, more is no faster.
LENGTH_MULTIPLE = 16  # Fewer distinct shapes for the matrix kernels to tune or compile for.

SampleLengths = SampleTable | TokenBatch  # Each has the prompts' keys, and both lengths.


@dataclass(frozen=True)
class Costs:
    """Cuts a list of samples into runs of equal cost, which keep a group's samples together.

    A sample that follows one with the same prompt pays for that prompt only if it starts a run.
    """

    totals: list[int]  # Of the samples before each place, taken as one run.
    restarts: list[int]  # What a run pays on top of that for starting at each place.

    @classmethod
    def of(
        cls, samples: SampleLengths, shares_prompts: bool, pairs_per_token: int | None = None
    ) -> "Costs":
        """Counts tokens. With `pairs_per_token`, it counts in pairs of a query and a key instead:
        those of attention, and so many for the rest of each token's work.
        """
        prefix, own = samples.prompt_length - 1, samples.response_length
        if pairs_per_token is not None:
            own = own * (pairs_per_token + prefix) + own * (own + 1) // 2
            prefix = prefix * pairs_per_token + prefix * (prefix + 1) // 2
        is_repeat = np.zeros(len(own), np.bool_)
        if shares_prompts:
            is_repeat[1:] = samples.prompt_key[1:] == samples.prompt_key[:-1]
        totals = np.cumsum(own + prefix * ~is_repeat)
        return cls([0, *totals.tolist()], (prefix * is_repeat).tolist())

    def __len__(self) -> int:
        return len(self.restarts)

    def fill(self, limit: int, most_runs: int | None = None) -> list[range]:
        """Returns runs as long as the limit allows. A sample that passes it is a run of its own."""
        runs: list[range] = []
        start = 0
        while start < len(self) and len(runs) != most_runs:
            room = limit + self.totals[start] - self.restarts[start]
            stop = max(bisect_right(self.totals, room) - 1, start + 1)
            runs.append(range(start, stop))
            start = stop
        return runs

    def split(self, parts: int) -> list[range]:
        """Returns so many runs, with the least possible maximum cost. The last may be empty."""
        limits = range(self.totals[-1] + 1)
        least = bisect_left(limits, True, key=lambda n: len(self.fill(n, parts + 1)) <= parts)
        runs = self.fill(least)
        return runs + [range(len(self), len(self))] * (parts - len(runs))


@dataclass(frozen=True)
class Packing:
    """Limits a micro-batch by samples or by tokens, or else chooses a token limit."""

    max_samples: int | None = None
    max_tokens: int | None = None
    length_multiple: int = 1
    pipeline_depth: int = 1
    context_ranks: int = 1  # They share a micro-batch, and the limit in tokens is for each.
    input_columns: tuple[str, ...] = ()  # Those that the model itself reads, such as the routes.
    shares_prompts: bool = True  # Whether a repeated prompt counts once against the limit.
    # So many pairs of a query and a key cost as much as the rest of one token's work.
    pairs_per_token: int | None = None

    def share_out(self, samples: SampleLengths, replicas: int) -> list[range]:
        """Returns each replica's places, balanced by tokens and by the cost of attention."""
        return Costs.of(samples, self.shares_prompts, self.pairs_per_token).split(replicas)

    def token_limit(self, device: torch.device, total: int, longest: int) -> int:
        """Returns a micro-batch's limit, for a batch of `total` tokens and its longest sample."""
        default = _CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS
        limit = (self.max_tokens or default) * self.context_ranks
        if self.max_tokens or self.pipeline_depth == 1:
            return limit
        # A pipeline idles unless it has a few micro-batches for each stage.
        return min(limit, total // (2 * self.pipeline_depth) + longest)


@dataclass(frozen=True)
class MicroBatch:
    """`tokens` and `positions` are the input. `rows` and `targets` list the trained tokens."""

    tokens: Tensor
    positions: Tensor
    segments: list[Segment]
    rows: Tensor  # Where in the input the token is predicted.
    targets: Tensor
    temperature: float  # Of the log-probabilities.
    # Columns by input token, each with the entry of the token that it predicts, or else -1.
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    is_cached: ClassVar[bool] = False

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> Tensor:
        return segment_attention(query, key, value, self.segments, *softmax)

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        return over_segments(inputs, self.segments)


class _SegmentStart(NamedTuple):
    """A segment is a sample's tokens from this position on."""

    sample: int
    position: int


@dataclass(frozen=True)
class MicroBatchPlan:
    """A run of a batch's samples. Its tensors exist only while it goes through the model."""

    batch: TokenBatch
    members: range
    segments: list[Segment]
    origins: list[_SegmentStart]  # Of the first segments. Any others are padding.
    device: torch.device
    temperature: float
    input_columns: tuple[str, ...]
    # Where one of these ids is trained, the micro-batch asks for the score of each in turn.
    end_ids: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        return sum(segment.length for segment in self.segments)

    @property
    def trained_tokens(self) -> int:
        return self._column_span.stop - self._column_span.start

    def padded_to(self, length: int) -> "MicroBatchPlan":
        """Adds padding that nothing else attends to."""
        more = length - self.length
        return replace(self, segments=[*self.segments, Segment(more)]) if more else self

    def build(self) -> MicroBatch:
        tokens, targets, positions = np.zeros((3, self.length), np.int64)
        is_row, inputs, first = np.zeros(self.length, np.bool_), dict[str, np.ndarray](), 0
        for (length, _), (sample, start) in zip(self.segments, self.origins, strict=False):
            record, stop = self.batch.records[sample], start + length
            here = slice(first, first + length)
            tokens[here], positions[here] = record.tokens[start:stop], np.arange(start, stop)
            # The one shift of labels: the prompt's last token predicts the response's first.
            targets[here] = record.tokens[start + 1 : stop + 1]
            if start + 1 == record.prompt_length:
                is_row[here] = record.trained_mask()[:length]
            for name in record.columns.keys() & self.input_columns:
                column = record.columns[name]
                if name not in inputs:
                    inputs[name] = np.full((self.length, *column.shape[1:]), -1, column.dtype)
                inputs[name][here] = column[start:stop]
            first += length
        rows = np.flatnonzero(is_row)
        rows, targets = _with_every_end(rows, targets[rows], self.end_ids)
        return MicroBatch(
            tokens=to_device(tokens, self.device),
            positions=to_device(positions, self.device),
            segments=self.segments,
            rows=to_device(rows, self.device),
            targets=to_device(targets, self.device),
            temperature=self.temperature,
            inputs={name: to_device(column, self.device) for name, column in inputs.items()},
        )

    def columns(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Returns these columns on the device, each with an entry for each trained token."""
        batch, members = self.batch, self.members
        counts = np.diff(batch.column_starts[members.start : members.stop + 1])
        owners = np.repeat(np.arange(members.start, members.stop), counts)

        def column(name: str) -> Tensor:
            if name in batch.token_columns:
                part = batch.token_columns[name][self._column_span]
                return to_device(part.numpy(), self.device) if part.is_cpu else part
            if name in batch.sample_columns:
                return to_device(batch.sample_columns[name][owners], self.device)
            values = owners if name == SAMPLE_ID else batch.recorded(name, members)
            return to_device(values, self.device)

        return {name: column(name) for name in names}

    @property
    def _column_span(self) -> slice:
        starts = self.batch.column_starts
        return slice(int(starts[self.members.start]), int(starts[self.members.stop]))


def pack(
    batch: TokenBatch, packing: Packing, device: torch.device, temperature: float = 1.0
) -> list[MicroBatchPlan]:
    """Returns at least one, since a rank with no samples still joins the collectives."""
    plans = []
    for members in _partition(batch, packing, device) or [range(0)]:
        segments, origins = _lay_out(batch, members)
        plan = MicroBatchPlan(
            batch, members, segments, origins, device, temperature, packing.input_columns
        )
        multiple = packing.length_multiple
        plans.append(plan.padded_to(-(-plan.length // multiple) * multiple or multiple))
    return plans


def empty_micro_batch(packing: Packing, device: torch.device) -> MicroBatchPlan:
    return pack(TokenBatch([]), packing, device)[0]


def score_tokens(
    batch: TokenBatch,
    packing: Packing,
    device: torch.device,
    temperature: float,
    score: Callable[[MicroBatch], Tensor],
) -> Tensor:
    """Returns a column, on the host, of what `score` gives for each micro-batch."""
    plans = pack(batch, packing, device, temperature)
    return torch.cat([score(plan.build()).cpu() for plan in plans])


def _with_every_end(
    rows: np.ndarray, targets: np.ndarray, end_ids: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    if not end_ids:
        return rows, targets
    is_end = np.isin(targets, end_ids)
    counts = np.where(is_end, len(end_ids), 1)
    targets = targets.repeat(counts)
    targets[is_end.repeat(counts)] = np.tile(end_ids, is_end.sum())
    return rows.repeat(counts), targets


def _partition(batch: TokenBatch, packing: Packing, device: torch.device) -> list[range]:
    if size := packing.max_samples:
        return [range(start, min(start + size, len(batch))) for start in range(0, len(batch), size)]
    if not len(batch):
        return []
    costs = Costs.of(batch, packing.shares_prompts)
    longest = int((batch.prompt_length + batch.response_length).max()) - 1
    limit = packing.token_limit(device, costs.totals[-1], longest)
    return [run for run in costs.split(len(costs.fill(limit))) if run]


def _lay_out(batch: TokenBatch, members: range) -> tuple[list[Segment], list[_SegmentStart]]:
    """A response's segment ends with the input that predicts its last trained token."""
    segments: list[Segment] = []
    origins: list[_SegmentStart] = []
    prompt, prefix = None, None
    for sample in members:
        record = batch.records[sample]
        if not len(places := np.flatnonzero(record.trained_mask())):
            continue
        if prompt is None or not np.array_equal(prompt, record.prompt):
            prompt, prefix = record.prompt, None
            if len(prompt) > 1:
                prefix = len(segments)
                segments.append(Segment(len(prompt) - 1))
                origins.append(_SegmentStart(sample, 0))
        segments.append(Segment(int(places[-1]) + 1, prefix))
        origins.append(_SegmentStart(sample, len(prompt) - 1))
    return segments, origins
