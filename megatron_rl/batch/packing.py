"""Balances a token batch, and packs it into flat micro-batches of prefix trees."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from megatron_rl.algorithms.columns import SAMPLE_ID
from megatron_rl.batch.prefix_trees import SamplePart, lay_out, shared_lengths
from megatron_rl.batch.table import SampleTable
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.image_tokens import BatchImages
from megatron_rl.ops.delta_states import DeltaInputs
from megatron_rl.ops.gated_delta import over_segments
from megatron_rl.ops.segment_attention import Segment, segment_attention
from megatron_rl.ops.varlen_attention import Softmax
from megatron_rl.runtime.device import to_device

_CPU_TOKENS, _GPU_TOKENS = 2048, 4096  # In a micro-batch. On a CPU, more is no faster.
_RUN_TOKENS = 64  # About what one more micro-batch costs.
LENGTH_MULTIPLE = 16  # Fewer distinct shapes for the matrix kernels to tune or compile for.

SampleLengths = SampleTable | TokenBatch  # Each has the prompts' keys, and both lengths.


@dataclass(frozen=True)
class Costs:
    """Cuts a list of samples into runs of equal cost, which keep a group's samples together.

    A sample that begins as the one before pays for that beginning only if it starts a run.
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

    @classmethod
    def of_tokens(cls, lengths: np.ndarray, shared: np.ndarray) -> "Costs":
        return cls([0, *np.cumsum(lengths - shared).tolist()], shared.tolist())

    def __len__(self) -> int:
        return len(self.restarts)

    def fill(self, limit: int, most_runs: int | None = None) -> list[range]:
        """Returns runs as long as the limit allows. A sample that passes it is a run of its own."""
        runs: list[range] = []
        start = 0
        while start < len(self) and len(runs) != most_runs:
            runs.append(range(start, self._reach(start, limit)))
            start = runs[-1].stop
        return runs

    def cheapest(self, limit: int) -> list[range]:
        """Returns runs within the limit that repeat the least, as a cut inside a tree is dear."""
        costs, stops = np.zeros(len(self) + 1, np.int64), [0] * len(self)
        for start in reversed(range(len(self))):
            reach = self._reach(start, limit)
            stops[start] = reach - int(costs[reach:start:-1].argmin())
            costs[start] = costs[stops[start]] + self.restarts[start] + _RUN_TOKENS
        runs = [range(stops[0])]
        while runs[-1].stop < len(self):
            runs.append(range(runs[-1].stop, stops[runs[-1].stop]))
        return runs

    def _reach(self, start: int, limit: int) -> int:
        room = limit + self.totals[start] - self.restarts[start]
        return max(bisect_right(self.totals, room) - 1, start + 1)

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
    shares_prompts: bool = True  # Whether the model computes a shared beginning once.
    # So many pairs of a query and a key cost as much as the rest of one token's work.
    pairs_per_token: int | None = None
    takes_pixels: bool = True  # Only the first stage of a pipeline has a vision tower.

    def share_out(self, samples: SampleLengths, replicas: int) -> list[range]:
        """Returns each replica's places, balanced by tokens and by the cost of attention."""
        return Costs.of(samples, self.shares_prompts, self.pairs_per_token).split(replicas)

    def token_limit(self, device: torch.device, total: int, longest: int, trunk: int = 0) -> int:
        """Returns a micro-batch's limit, for a batch of `total` tokens and its longest sample.

        An episode's segments share up to `trunk` tokens, which must leave room for their own.
        """
        default = (_CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS) * self.context_ranks
        limit = max(default, trunk + min(trunk, default))
        limit = self.max_tokens * self.context_ranks if self.max_tokens else limit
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
    # Columns by trained token, which say what else the output layer is to score.
    target_columns: Mapping[str, Tensor] = field(default_factory=dict)
    images: BatchImages | None = None
    is_cached: ClassVar[bool] = False

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax
    ) -> Tensor:
        return segment_attention(query, key, value, self.segments, *softmax)

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        return over_segments(inputs, self.segments)


@dataclass(frozen=True)
class MicroBatchPlan:
    """A run of a batch's samples. Its tensors exist only while it goes through the model."""

    batch: TokenBatch
    members: range
    segments: list[Segment]
    parts: list[SamplePart]  # They fill the first segments. Any others are padding.
    device: torch.device
    temperature: float
    input_columns: tuple[str, ...]
    # Where one of these ids is trained, the micro-batch asks for the score of each in turn.
    end_ids: tuple[int, ...] = ()
    target_columns: tuple[str, ...] = ()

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
        tokens, positions = np.zeros((2, self.length), np.int64)
        inputs, first = dict[str, np.ndarray](), 0
        places = np.empty(0, np.int64)  # Of the latest sample's inputs.
        found, images = [np.empty((2, 0), np.int64)], None
        for sample, start, stop in self.parts:
            record, own = self.batch.records[sample], np.arange(start, stop)
            here = slice(first, first + len(own))
            tokens[here], positions[here] = record.tokens[start:stop], own
            places = np.concatenate([places[:start], own + first - start])
            # The one shift of labels: the prompt's last token predicts the response's first.
            trained = record.prompt_length + np.flatnonzero(record.trained_mask())
            found.append(np.stack([places[trained - 1], record.tokens[trained]]))
            for name in record.columns.keys() & self.input_columns:
                column = record.columns[name]
                if name not in inputs:
                    inputs[name] = np.full((self.length, *column.shape[1:]), -1, column.dtype)
                inputs[name][here] = column[start:stop]
            if record.images:
                images = images or BatchImages(self.length)
                images.add(first, record.tokens, record.images, start, stop)
            first = here.stop
        rows, targets = np.concatenate(found, axis=1)
        rows, targets = _with_every_end(rows, targets, self.end_ids)
        return MicroBatch(
            tokens=to_device(tokens, self.device),
            positions=to_device(positions, self.device),
            segments=self.segments,
            rows=to_device(rows, self.device),
            targets=to_device(targets, self.device),
            temperature=self.temperature,
            inputs={name: to_device(column, self.device) for name, column in inputs.items()},
            target_columns=self.columns(self.target_columns),
            images=images,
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
    shared = shared_lengths(batch, packing.input_columns, only_prompts=not packing.shares_prompts)
    for members in _partition(batch, shared * packing.shares_prompts, packing, device) or [
        range(0)
    ]:
        segments, parts = lay_out(batch, members, shared)
        plan = MicroBatchPlan(
            batch, members, segments, parts, device, temperature, packing.input_columns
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


def _partition(
    batch: TokenBatch, shared: np.ndarray, packing: Packing, device: torch.device
) -> list[range]:
    if size := packing.max_samples:
        return [range(start, min(start + size, len(batch))) for start in range(0, len(batch), size)]
    if not len(batch):
        return []
    lengths = batch.prompt_length + batch.response_length - 1
    costs, trunk = Costs.of_tokens(lengths, shared), int(shared[list(batch.forks)].max(initial=0))
    limit = packing.token_limit(device, costs.totals[-1], int(lengths.max()), trunk)
    if trunk:
        return costs.cheapest(limit)
    return [run for run in costs.split(len(costs.fill(limit))) if run]
