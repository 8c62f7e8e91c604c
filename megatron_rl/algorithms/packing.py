"""Packs samples into flat micro-batches, with each shared prompt in once."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import torch
from torch import Tensor

from megatron_rl.ops.segment_attention import Segment, segment_attention
from megatron_rl.samples import Sample

DEFAULT_MAX_TOKENS = 4096


@dataclass(frozen=True)
class Packing:
    """Limits a micro-batch by samples or by tokens, or else chooses a token limit."""

    max_samples: int | None = None
    max_tokens: int | None = None
    length_multiple: int = 1
    pipeline_depth: int = 1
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

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return segment_attention(query, key, value, self.segments)


def trained_places(sample: Sample) -> list[int]:
    """The places in the response whose loss mask is 1."""
    mask = sample.loss_mask
    return [place for place in range(len(sample.response_tokens)) if mask is None or mask[place]]


def pack(
    samples: Sequence[Sample], packing: Packing, device: torch.device, temperature: float = 1.0
) -> list[MicroBatch]:
    """At least one micro-batch, since a rank with no samples still joins the collectives."""
    return [
        _flatten(samples, owners, packing.length_multiple, device, temperature)
        for owners in _partition(samples, packing)
    ]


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


def _partition(samples: Sequence[Sample], packing: Packing) -> Iterable[list[int]]:
    if packing.max_samples:
        return _fill(samples, packing.shares_prompts, max_samples=packing.max_samples)
    full = list(_fill(samples, packing.shares_prompts, max_tokens=_token_limit(samples, packing)))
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


def _token_limit(samples: Sequence[Sample], packing: Packing) -> int:
    if packing.max_tokens or packing.pipeline_depth == 1:
        return packing.max_tokens or DEFAULT_MAX_TOKENS
    # A pipeline idles unless it has a few micro-batches for each stage.
    total = sum(map(_added_tokens, samples, [None, *samples]))
    longest = max((_added_tokens(sample, None) for sample in samples), default=0)
    return min(DEFAULT_MAX_TOKENS, total // (2 * packing.pipeline_depth) + longest)


def _added_tokens(sample: Sample, previous: Sample | None) -> int:
    shares_prompt = previous is not None and previous.prompt_tokens == sample.prompt_tokens
    return len(sample.response_tokens) + (0 if shares_prompt else len(sample.prompt_tokens) - 1)


def _flatten(
    samples: Sequence[Sample],
    members: Sequence[int],
    length_multiple: int,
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

    def add_segment(inputs: Sequence[int], start: int, prefix: int | None) -> int | None:
        if not inputs:
            return None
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
            prefix = add_segment(prompt[:-1], 0, None)
        rows += [len(tokens) + place for place in places]
        targets += [sample.response_tokens[place] for place in places]
        owners += [owner] * len(places)
        recorded = sample.rollout_log_probs
        log_probs += [recorded[place] if recorded else math.nan for place in places]
        # The one shift of labels: the prompt's last token predicts the response's first.
        add_segment((prompt[-1], *sample.response_tokens[: places[-1]]), len(prompt) - 1, prefix)
    add_segment([0] * (-len(tokens) % length_multiple if tokens else length_multiple), 0, None)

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
    )
