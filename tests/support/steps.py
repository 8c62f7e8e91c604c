"""One step on given samples, which start out scattered over the ranks."""

from dataclasses import dataclass

import torch.distributed as dist

from megatron_rl import Sample
from megatron_rl.batch.advantages import Advantages, estimate_advantages
from megatron_rl.batch.share import SampleShare
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.record import Record
from megatron_rl.run import update
from megatron_rl.run.step_batches import receive_batches
from megatron_rl.runtime.ranks import Ranks, on_host


@dataclass(frozen=True)
class Experience:
    sample: Sample
    advantage: float


def as_record(sample):
    return sample if isinstance(sample, Record) else Record.of(sample)


def scattered(samples, ranks):
    """Neighbours are on different ranks, so that nearly every sample has to move."""
    own = range(ranks.rank, len(samples), ranks.size)
    return SampleShare.gather({n: as_record(samples[n]) for n in own}, ranks)


def token_batch(samples):
    return TokenBatch(list(map(Record.of, samples)))


def train_step(trainer, experiences, config, demonstrations=(), frozen=None):
    """Collective; every rank passes the same."""
    ranks = on_host(range(dist.get_world_size()))
    end_ids = {column: model.end_ids for column, model in (frozen or {}).items()}
    samples = scattered([experience.sample for experience in experiences], ranks)
    values = [experience.advantage for experience in experiences]
    advantages = Advantages(list(range(len(values))), values, {})
    shown = scattered(demonstrations, ranks) if demonstrations else None
    batches = receive_batches(samples, advantages, shown, trainer, config.spec, ranks)
    return update.train_step(trainer, batches, config.spec, end_ids, 0)


def build_experiences(samples, config):
    limit = config.sampling.rollout_max_response_len
    found = estimate_advantages(scattered(samples, Ranks()), config.loss, {"": limit}, Ranks())
    pairs = zip(found.places, found.values, strict=True)
    return [Experience(samples[place], value) for place, value in pairs], found.metrics
