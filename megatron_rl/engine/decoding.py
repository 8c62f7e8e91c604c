"""The generation loop."""

import math
from collections import deque
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from megatron_rl.engine.batches import DecodeBatch, PrefillBatch
from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.sampler import noise_keys
from megatron_rl.engine.scheduler import Scheduler
from megatron_rl.engine.sequences import Rollout
from megatron_rl.errors import RunError
from megatron_rl.samples import SamplingParams

# Waits for a batch, and returns a token and its log-probability for each row that samples.
Pending = Callable[[], list[list[float]]]


class Runner(Protocol):
    """Runs batches through a model in the order given, `depth` of them at a time."""

    @property
    def depth(self) -> int: ...

    def prefill(self, batch: PrefillBatch) -> Pending: ...

    def decode(self, batch: DecodeBatch, keys: Tensor, params: SamplingParams) -> Pending: ...


def run_to_end(
    scheduler: Scheduler, runner: Runner, cache: KVCache, params: SamplingParams
) -> None:
    in_flight: deque[tuple[list[Rollout], Pending]] = deque()
    while not scheduler.done:
        has_room = len(in_flight) < runner.depth
        if has_room and (prefixes := scheduler.admit()):
            in_flight.append(([], runner.prefill(PrefillBatch.of(prefixes, cache))))
        elif has_room and (rollouts := scheduler.next_decode()):
            ids = [rollout.request.sample_id for rollout in rollouts]
            keys = noise_keys(params.seed, ids, [len(rollout.tokens) for rollout in rollouts])
            batch = DecodeBatch.of(rollouts, cache)
            in_flight.append((rollouts, runner.decode(batch, keys, params)))
        else:
            rollouts, pending = in_flight.popleft()
            for rollout, (token, log_prob) in zip(rollouts, pending(), strict=True):
                check_finite(log_prob, rollout.request.sample_id)
                scheduler.commit(rollout, int(token), log_prob)


def check_finite(log_prob: float, sample_id: int) -> None:
    if not math.isfinite(log_prob):
        raise RunError(
            f"the logits of sample {sample_id} are not finite; the weights are damaged, or "
            "training has diverged (lower --lr)"
        )
