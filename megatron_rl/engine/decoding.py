"""The generation loop."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from megatron_rl.engine.batches import DecodeBatch, PrefillBatch
from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.scheduler import Scheduler
from megatron_rl.engine.sequences import Prefix, Rollout
from megatron_rl.errors import RunError

# Waits for a batch, and returns a token and its log-probability for each row, padding too.
Pending = Callable[[], list[list[float]]]


class Runner(Protocol):
    """Runs batches through a model in the order given, `depth` of them at a time."""

    @property
    def depth(self) -> int: ...

    def prefill(self, batch: PrefillBatch, prefixes: Sequence[Prefix]) -> Pending: ...

    def decode(self, batch: DecodeBatch, rollouts: Sequence[Rollout]) -> Pending: ...


def run_to_end(scheduler: Scheduler, runner: Runner, cache: KVCache, seed: int) -> None:
    in_flight: deque[tuple[list[Rollout], Pending]] = deque()
    while not scheduler.done:
        has_room = len(in_flight) < runner.depth
        if has_room and (prefixes := scheduler.admit()):
            in_flight.append(([], runner.prefill(PrefillBatch.of(prefixes, cache), prefixes)))
        elif has_room and (rollouts := scheduler.next_decode()):
            batch = DecodeBatch.of(rollouts, cache, seed)
            in_flight.append((rollouts, runner.decode(batch, rollouts)))
        else:
            rollouts, pending = in_flight.popleft()
            for rollout, (token, log_prob) in zip(rollouts, pending(), strict=False):
                check_finite(log_prob, rollout.request.sample_id)
                scheduler.commit(rollout, int(token), log_prob)


def check_finite(log_prob: float, sample_id: int) -> None:
    if not math.isfinite(log_prob):
        raise RunError(
            f"the logits of sample {sample_id} are not finite; the weights are damaged, or "
            "training has diverged (lower --lr)"
        )
