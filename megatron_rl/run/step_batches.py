"""Splits a step into optimizer updates, and brings each replica its tokens."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from megatron_rl.algorithms.columns import ADVANTAGE, WEIGHT
from megatron_rl.algorithms.losses import token_weights
from megatron_rl.backends.protocols import Trainer
from megatron_rl.batch.advantages import Advantages
from megatron_rl.batch.share import SampleShare
from megatron_rl.batch.table import SampleTable
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.config import RunSpec
from megatron_rl.record import Record
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import SampleMixin

# Columns by segment: its episode's place in the step, and its own number in that episode.
PLACE, SEGMENT = "place", "segment"
_PROBES = 4


@dataclass(frozen=True)
class UpdateBatch:
    """This replica's share of one update."""

    rollouts: TokenBatch
    demonstrations: TokenBatch
    demonstrated_tokens: int  # Over all replicas.


@dataclass(frozen=True)
class StepBatches:
    updates: list[UpdateBatch]
    computed_token_share: float | None  # Samples without a gradient are not computed.
    rewards: Mapping[int, float]  # By place, where a critic is to make advantages of them.


class _Weighted(NamedTuple):
    place: int
    advantage: float
    weight: float  # Of each of its trained tokens.


def receive_batches(
    samples: SampleShare,
    advantages: Advantages,
    demonstrations: SampleShare | None,
    trainer: Trainer | None,
    spec: RunSpec,
    ranks: Ranks,
) -> StepBatches:
    """Collective over the job. A rank without a trainer only sends, and gets no update."""
    table = samples.table
    updates = _plan_updates(table, advantages, spec) if trainer else []
    shares = [[u[n] for n in _share(table, [one.place for one in u], trainer)] for u in updates]
    pixels = bool(trainer and trainer.packing.takes_pixels)
    places = [one.place for share in shares for one in share]
    segments = samples.fetch_bare(places, ranks, with_pixels=pixels)
    batches = [_weighted_batch(share, segments) for share in shares]

    shown, tokens = [TokenBatch([])] * len(updates), [0] * len(updates)
    if demonstrations:
        theirs = demonstrations.table
        parts = SampleMixin.split_evenly(range(len(theirs)), len(updates)) if updates else []
        own = [[part[n] for n in _share(theirs, part, trainer)] for part in parts]
        places = [place for part in own for place in part]
        segments = demonstrations.fetch_bare(places, ranks, with_pixels=pixels)
        shown = [TokenBatch([one for place in part for one in segments[place]]) for part in own]
        tokens = [int(theirs.trained_tokens[part].sum()) for part in parts]

    total = table.trained_tokens[advantages.places].sum()
    computed = table.trained_tokens[[one.place for u in updates for one in u if one.weight]].sum()
    return StepBatches(
        [UpdateBatch(*parts) for parts in zip(batches, shown, tokens, strict=True)],
        float(computed / total) if total else None,
        dict(zip(advantages.places, advantages.values, strict=True)) if spec.critic else {},
    )


def _plan_updates(
    table: SampleTable, advantages: Advantages, spec: RunSpec
) -> list[list[_Weighted]]:
    """Returns each update's samples that have a gradient. The others count in its denominators."""
    loss, trained = spec.loss, table.trained_tokens.tolist()
    pairs = list(zip(advantages.places, advantages.values, strict=True))
    count = math.ceil(len(pairs) / (spec.policy.batch.global_batch_size or len(pairs) or 1))
    all_count = loss.has_regularisers or loss.custom_loss_function_path or loss.has_critic
    updates = []
    for part in SampleMixin.split_evenly(pairs, count or 1):
        tokens = [trained[place] for place, _ in part]
        weights = token_weights(loss.loss_aggregation, tokens, spec.sampling.max_new_tokens)
        weighted = [_Weighted(*pair, weight) for pair, weight in zip(part, weights, strict=True)]
        updates.append([one for one in weighted if one.advantage or all_count])
    if not (spec.critic or any(trained[one.place] for update in updates for one in update)):
        # With nothing to learn, a few samples still show whether generator and trainer agree.
        probes = [place for place, tokens in enumerate(trained) if tokens]
        updates[0] += [_Weighted(p, 0, 0) for p in probes[:: len(probes) // _PROBES or 1][:_PROBES]]
    return updates


def _share(table: SampleTable, places: Sequence[int], trainer: Trainer | None) -> range:
    """Returns which of these places are this replica's."""
    if trainer is None:
        return range(0)
    replicas = trainer.replicas
    return trainer.packing.share_out(table.select(places), replicas.size)[replicas.rank]


def _weighted_batch(
    share: Sequence[_Weighted], segments: Mapping[int, Sequence[Record]]
) -> TokenBatch:
    """Each segment of an episode is a sample of the batch, with the episode's own two numbers."""
    owners = [one for one in share for _ in segments[one.place]]
    # In the order of their tokens, each follows the segment that it has most in common with.
    trees = [
        numbered
        for one in share
        for numbered in sorted(enumerate(segments[one.place]), key=lambda n: n[1].tokens.tobytes())
    ]
    forks = [n for n in range(1, len(owners)) if owners[n].place == owners[n - 1].place]
    batch = TokenBatch([segment for _, segment in trees], forks)
    batch.sample_columns[PLACE] = np.array([one.place for one in owners], np.int64)
    batch.sample_columns[SEGMENT] = np.array([number for number, _ in trees], np.int64)
    for name, values in (
        (ADVANTAGE, [one.advantage for one in owners]),
        (WEIGHT, [one.weight for one in owners]),
    ):
        batch.sample_columns[name] = torch.tensor(values, dtype=torch.float32).numpy()
    return batch
