"""The most work that a run gives its ranks: how many sequences, and how long."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megatron_rl.batch.packing import Packing


@dataclass(frozen=True)
class Sequences:
    """So many samples over all replicas, each taken to be as long as the longest can be."""

    count: int
    group_size: int  # So many of them share a prompt.
    prompt: int
    response: int

    @property
    def length(self) -> int:
        """A sample's last token is never an input."""
        return self.prompt + self.response - 1

    def groups_in(self, samples: int) -> int:
        return -(-samples // self.group_size)

    def share_of(self, replicas: int) -> int:
        """Counts the samples of the replica that is dealt the most groups."""
        return -(-self.groups_in(self.count) // replicas) * self.group_size


@dataclass(frozen=True)
class Workload:
    updates: tuple[Sequences, ...]  # What one update trains on: rollouts, demonstrations or both.
    rollouts: tuple[Sequences, ...]  # What is generated in one go: a step's, or an evaluation's.
    has_one_turn: bool = True


@dataclass(frozen=True)
class MicroBatches:
    """A replica's share of an update. `tokens` and `trained` are a CP rank's, in the largest."""

    count: int
    tokens: int
    trained: int
    listed: int = 0  # The keys of a GPU's attention, which lists a prompt once for each sample.
    samples: int = 1

    @classmethod
    def of(
        cls, updates: Sequence[Sequences], packing: Packing, replicas: int, device: torch.device
    ) -> "MicroBatches":
        """Rollouts and demonstrations are packed apart, and go through the pipeline together."""
        kinds = [_packed(one, packing, -(-one.count // replicas), device) for one in updates]
        return cls(
            sum(kind.count for kind in kinds),
            max(kind.tokens for kind in kinds),
            max(kind.trained for kind in kinds),
            max(kind.listed for kind in kinds),
            min(kind.samples for kind in kinds),
        )


def _packed(each: Sequences, packing: Packing, samples: int, device: torch.device) -> MicroBatches:
    def tokens_of(count: int, prompts: int) -> int:
        prompts = min(prompts, count) if packing.shares_prompts else count
        return count * each.response + prompts * (each.prompt - 1)

    whole = tokens_of(samples, each.groups_in(samples))
    if packing.max_samples:
        size = min(packing.max_samples, samples)
        # A micro-batch may start with the last sample of a group.
        tokens = min(tokens_of(size, 1 + each.groups_in(size - 1)), whole)
        count = -(-samples // size)
    else:
        # Shorter samples can fill the limit exactly, and a longer one is a micro-batch of its own.
        tokens = max(min(packing.token_limit(device, whole, each.length), whole), each.length)
        count = min(-(-whole // tokens), samples)
    padded = tokens + -tokens % packing.length_multiple
    trained = min(tokens - (each.prompt - 1), samples * each.response)
    own = padded // packing.context_ranks
    if not packing.max_samples:
        size = min(-(-trained // each.response), samples)
    listed = padded + size * (each.prompt - 1) * packing.shares_prompts
    if (ranks := packing.context_ranks) > 1:  # Each of a rank's two spans sees back to its start.
        listed = listed // ranks + each.length
    return MicroBatches(count, own, min(trained, own), listed, size)
