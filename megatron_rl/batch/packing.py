"""Packs samples into flat micro-batches, with each shared prompt in once."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_rl.ops.segment_attention import Segment, segment_attention
from megatron_rl.samples import Routes, Sample

_CPU_TOKENS, _GPU_TOKENS = 2048, 4096  # In a micro-batch. On a CPU, more is no faster.


@dataclass(frozen=True)
class Packing:
    """Limits a micro-batch by samples or by tokens, or else chooses a token limit."""

    max_samples: int | None = None
    max_tokens: int | None = None
    length_multiple: int = 1
    pipeline_depth: int = 1
    context_ranks: int = 1  # They share a micro-batch, and the limit in tokens is for each.
    with_routes: bool = False
    shares_prompts: bool = True  # Whether a repeated prompt counts once against the limit.


@dataclass(frozen=True)
class MicroBatch:
    """`tokens` and `positions` are the input. The other tensors have a row a trained token."""

    tokens: Tensor
    positions: Tensor
    segments: list[Segment]
    rows: Tensor  # Where in the input the token is predicted.
    targets: Tensor
    owners: Tensor  # Its sample's place in what was packed.
    rollout_log_probs: Tensor  # NaN where the sample has none.
    temperature: float  # Of the log-probabilities.
    routes: Tensor | None = None  # The generator's, for each input token; -1 where it had none.

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return segment_attention(query, key, value, self.segments, scale)


def trained_places(sample: Sample) -> list[int]:
    """The places in the response whose loss mask is 1."""
    mask = sample.loss_mask
    return [place for place in range(len(sample.response_tokens)) if mask is None or mask[place]]


def pack(
    samples: Sequence[Sample], packing: Packing, device: torch.device, temperature: float = 1.0
) -> list[MicroBatch]:
    """At least one micro-batch, since a rank with no samples still joins the collectives."""
    return [
        _flatten(samples, owners, packing, device, temperature)
        for owners in _partition(samples, packing, device)
    ]


def lengthened(batch: MicroBatch, length: int) -> MicroBatch:
    """With padding that nothing else attends to."""
    if not (more := length - len(batch.tokens)):
        return batch
    return replace(
        batch,
        tokens=pad(batch.tokens, (0, more)),
        positions=pad(batch.positions, (0, more)),
        segments=[*batch.segments, Segment(more)],
        routes=None if batch.routes is None else pad(batch.routes, (0, 0, 0, 0, 0, more), value=-1),
    )


def score_responses(
    samples: Sequence[Sample],
    packing: Packing,
    device: torch.device,
    temperature: float,
    score: Callable[[MicroBatch], list[float]],
) -> list[list[float]]:
    """A value for every response token, masked or not."""
    unmasked = [replace(sample, loss_mask=None) for sample in samples]
    flat = chain.from_iterable([score(b) for b in pack(unmasked, packing, device, temperature)])
    return [list(islice(flat, len(sample.response_tokens))) for sample in samples]


def share_out(samples: Sequence[Sample], packing: Packing, parts: int) -> list[list[int]]:
    """Runs of places, which keeps groups together, with as few tokens in the fullest as can be."""

    def cut(limit: int) -> list[list[int]]:
        return list(_fill(samples, packing.shares_prompts, max_tokens=limit))

    most = sum(_added_tokens(sample, None) for sample in samples)
    least = (
        bisect_left(range(most), True, key=lambda n: len(cut(n)) <= parts) if parts > 1 else most
    )
    runs = cut(least)
    return runs + [[] for _ in range(parts - len(runs))]


def _partition(
    samples: Sequence[Sample], packing: Packing, device: torch.device
) -> Iterable[list[int]]:
    if packing.max_samples:
        return _fill(samples, packing.shares_prompts, max_samples=packing.max_samples)
    limit = _token_limit(samples, packing, _CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS)
    full = list(_fill(samples, packing.shares_prompts, max_tokens=limit))
    return filter(None, share_out(samples, packing, len(full))) if samples else full


def _fill(
    samples: Sequence[Sample],
    shares_prompts: bool,
    max_tokens: float = math.inf,
    max_samples: float = math.inf,
) -> Iterator[list[int]]:
    owners: list[int] = []
    tokens = 0
    for place, sample in enumerate(samples):
        added = _added_tokens(sample, samples[place - 1] if owners and shares_prompts else None)
        if owners and (len(owners) >= max_samples or tokens + added > max_tokens):
            yield owners
            owners, tokens, added = [], 0, _added_tokens(sample, None)
        owners.append(place)
        tokens += added
    yield owners


def _token_limit(samples: Sequence[Sample], packing: Packing, default: int) -> int:
    limit = (packing.max_tokens or default) * packing.context_ranks
    if packing.max_tokens or packing.pipeline_depth == 1:
        return limit
    # A pipeline idles unless it has a few micro-batches for each stage.
    total = sum(map(_added_tokens, samples, [None, *samples]))
    longest = max((_added_tokens(sample, None) for sample in samples), default=0)
    return min(limit, total // (2 * packing.pipeline_depth) + longest)


def _added_tokens(sample: Sample, previous: Sample | None) -> int:
    shares_prompt = previous is not None and previous.prompt_tokens == sample.prompt_tokens
    return len(sample.response_tokens) + (0 if shares_prompt else len(sample.prompt_tokens) - 1)


def _flatten(
    samples: Sequence[Sample],
    members: Sequence[int],
    packing: Packing,
    device: torch.device,
    temperature: float,
) -> MicroBatch:
    tokens: list[int] = []
    positions: list[int] = []
    segments: list[Segment] = []
    rows: list[int] = []
    targets: list[int] = []
    owners: list[int] = []
    log_probs: list[float] = []
    routes: list[tuple[int, np.ndarray]] = []

    def add_segment(
        inputs: Sequence[int], start: int, prefix: int | None, known: Routes | None = None
    ) -> int | None:
        if not inputs:
            return None
        if known and packing.with_routes:
            routes.append((len(tokens), known.array()[start : start + len(inputs)]))
        tokens.extend(inputs)
        positions.extend(range(start, start + len(inputs)))
        segments.append(Segment(len(inputs), prefix))
        return len(segments) - 1

    prompt, prefix = None, None
    for owner in members:
        sample = samples[owner]
        places = trained_places(sample)
        if not places:
            continue
        if sample.prompt_tokens != prompt:
            prompt = sample.prompt_tokens
            prefix = add_segment(prompt[:-1], 0, None, sample.routes)
        rows += [len(tokens) + place for place in places]
        targets += [sample.response_tokens[place] for place in places]
        owners += [owner] * len(places)
        recorded = sample.rollout_log_probs
        log_probs += [recorded[place] if recorded else math.nan for place in places]
        # The one shift of labels: the prompt's last token predicts the response's first.
        inputs = (prompt[-1], *sample.response_tokens[: places[-1]])
        add_segment(inputs, len(prompt) - 1, prefix, sample.routes)
    multiple = packing.length_multiple
    add_segment([0] * (-len(tokens) % multiple if tokens else multiple), 0, None)

    def ids(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=device)

    return MicroBatch(
        tokens=ids(tokens),
        positions=ids(positions),
        segments=segments,
        rows=ids(rows),
        targets=ids(targets),
        owners=ids(owners),
        rollout_log_probs=torch.tensor(log_probs, dtype=torch.float32, device=device),
        temperature=temperature,
        routes=_lay_out(routes, len(tokens)).to(device) if routes else None,
    )


def _lay_out(routes: Sequence[tuple[int, np.ndarray]], tokens: int) -> Tensor:
    table = np.full((tokens, *routes[0][1].shape[1:]), -1, dtype=np.int16)
    for start, part in routes:
        table[start : start + len(part)] = part
    return torch.from_numpy(table)
