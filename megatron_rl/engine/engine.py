"""The generation loop, which stays open while sequences arrive and leave."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import count
from operator import attrgetter
from typing import Protocol

import numpy as np

from megatron_rl.engine.batches import PrefillBatch
from megatron_rl.engine.blocks import BlockManager
from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.capacity import Blocks, pages_for
from megatron_rl.engine.sampler import check_finite, noise_stream
from megatron_rl.engine.scheduler import Scheduler
from megatron_rl.engine.sequences import Prefix, Sequence, Turn
from megatron_rl.image_tokens import Images, images_within, shift_after

_FORKS = 3  # An agent may go back to an earlier segment, as after a subagent.

# Waits for a batch, and returns each row's token and log-probability, padding too, and then what
# the sampler has listed for each row, if anything.
PendingTokens = Callable[[], tuple[list[int], list[float], list[np.ndarray]]]


class Runner(Protocol):
    """Runs batches through a model in the order given."""

    depth: int  # The number of pipeline stages, and so of batches that keep them all busy.
    ahead: int  # 1 if a step can start before the host has seen the last step's tokens, and else 0.

    def run(self, prefill: PrefillBatch | None, sequences: list[Sequence]) -> PendingTokens:
        """Starts one forward pass, which computes the chunks and draws for the sequences."""


class StopRules(Protocol):
    @property
    def eos_ids(self) -> Collection[int]: ...

    def is_stop(self, tokens: list[int], stop: tuple[str, ...]) -> bool: ...


class Engine:
    """Generates tokens. Every rank of a replica must make the same calls, in the same order.

    A sequence's tokens depend on its prompt, its noise and the weights, and not on what else runs.
    """

    def __init__(self, runner: Runner, cache: KVCache, rules: StopRules, max_running: int) -> None:
        self._runner, self._cache, self._rules = runner, cache, rules
        self.scheduler = Scheduler(
            BlockManager(Blocks(), cache.footprint),
            max_running=max_running,
            lanes=runner.depth,
            ahead=runner.ahead,
        )
        self._in_flight: deque[tuple[list[Sequence], PendingTokens]] = deque()
        self._prefixes: dict[tuple[tuple[int, ...], Images], Prefix] = {}
        self._prefix_numbers = count()
        self._latest: dict[int, tuple[Prefix, ...]] = {}  # Of each sample.
        self.batches_started = 0

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self._in_flight)

    def allocate_cache(self, blocks: Blocks) -> None:
        self.free_cache()
        self.scheduler.blocks = BlockManager(blocks, self._cache.footprint)
        for sequence in self.scheduler.unfinished:
            self._make_room(sequence.prefix, sequence.longest)
        self._cache.allocate(blocks)

    def free_cache(self) -> None:
        """Drops all KV and states, as a change of weights must. Sequences keep their tokens."""
        self.scheduler.free_all_blocks()
        while self._in_flight:
            self._collect()
        self.scheduler.blocks = BlockManager(Blocks(), self._cache.footprint)
        self._prefixes = {s.prefix.key: s.prefix for s in self.scheduler.unfinished}
        self._latest = {}
        self._cache.free()

    def submit(
        self,
        prompt: tuple[int, ...],
        turn: Turn,
        *,
        sample_id: int,
        seed: int,
        response: Iterable[int] = (),
        images: Images = (),
    ) -> Sequence:
        """The turn follows any `response` that the sequence already has. Both may show `images`."""
        shared, shown = prompt[:-1], images_within(prompt, images)
        if (prefix := self._prefixes.get((shared, shown))) is None:
            prefix = Prefix(shared, next(self._prefix_numbers), images=shown)
            prefix.forked_from, self._prefixes[prefix.key] = self._latest.get(sample_id, ()), prefix
        self._latest[sample_id] = (prefix, *self._latest.get(sample_id, ()))[:_FORKS]
        stream = noise_stream(seed, sample_id)
        sequence = Sequence(sample_id, stream, prefix, [prompt[-1]], turn, longest=0)
        self._start_turn(sequence, response, turn, images)
        return sequence

    def extend(
        self, sequence: Sequence, tokens: Iterable[int], turn: Turn, images: Images = ()
    ) -> None:
        """Appends tokens to a finished sequence, and samples on from any blocks that it kept."""
        if sequence.finish_reason is None:
            raise ValueError(f"sample {sequence.sample_id} has not finished its turn")
        self._start_turn(sequence, tokens, turn, images)

    def _start_turn(
        self, sequence: Sequence, tokens: Iterable[int], turn: Turn, images: Images
    ) -> None:
        given = list(tokens)
        longest = len(sequence.response) + len(given) + turn.max_new_tokens
        self._make_room(sequence.prefix, longest)
        sequence.response += given
        if images:
            sequence.images += images
            sequence.shift += shift_after(images)
        sequence.log_probs += [math.nan] * len(given)
        sequence.turn, sequence.turn_start, sequence.listed = turn, len(sequence.response), []
        sequence.longest, sequence.finish_reason = longest, None
        self.scheduler.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Frees a sequence's blocks, whether it waits, runs or is kept. It gets no more tokens."""
        self.scheduler.remove(sequence)

    def step(self) -> list[Sequence]:
        """Starts a batch, or else waits for the oldest one. Returns the sequences that finished."""
        has_room = len(self._in_flight) < self._runner.depth + self._runner.ahead
        if has_room and self._start_batch():
            self.batches_started += 1
            self.scheduler.counts.decode_steps += 1
            return []
        if self._in_flight:
            return self._collect()
        if self.has_work and not self._cache.layers:
            raise RuntimeError("the engine has no cache; call allocate_cache first")
        return []

    def _start_batch(self) -> bool:
        scheduler = self.scheduler
        # Built first, since the chunks' owners may lose their blocks to those that decode.
        chunks = scheduler.next_prefill()
        prefill = PrefillBatch.of(chunks, self._cache, scheduler.reuses) if chunks else None
        if scheduler.reuses:
            self._cache.copy_blocks([reuse.blocks for reuse in scheduler.reuses])
        # Attention reads a shared prompt once for the rows that lie side by side.
        if sequences := sorted(scheduler.next_decode(), key=attrgetter("prefix.number")):
            self._cache.update_tables(scheduler.table_updates)
            scheduler.table_updates.clear()
        elif prefill is None:
            return False
        self._in_flight.append((sequences, self._runner.run(prefill, sequences)))
        return True

    def _collect(self) -> list[Sequence]:
        sequences, pending = self._in_flight.popleft()
        tokens, log_probs, listed = pending()
        if not math.isfinite(sum(log_probs)):
            for sequence, log_prob in zip(sequences, log_probs, strict=False):
                check_finite(log_prob, sequence.sample_id)
        finished, eos_ids = [], self._rules.eos_ids
        for row, (sequence, token) in enumerate(zip(sequences, tokens, strict=False)):
            sequence.in_flight -= 1
            if sequence.slot is None:
                continue  # It stopped running meanwhile. If it goes on, it draws the same again.
            response, turn = sequence.response, sequence.turn
            response.append(token)
            sequence.log_probs.append(log_probs[row])
            if listed:
                sequence.listed.append(listed[row])
            if token in eos_ids or (turn.stop and self._ends_in_stop_string(sequence)):
                sequence.finish_reason = "stop"
            elif len(response) == sequence.longest:
                sequence.finish_reason = "length"
            else:
                continue
            self.scheduler.remove(sequence, keeps_pages=turn.keeps_pages)
            finished.append(sequence)
        return finished

    def _ends_in_stop_string(self, sequence: Sequence) -> bool:
        start, response = sequence.turn_start - sequence.turn.sampled_before, sequence.response
        return self._rules.is_stop(response[start:] if start else response, sequence.turn.stop)

    def _make_room(self, prefix: Prefix, response_tokens: int) -> None:
        cache, total = self._cache, self.scheduler.blocks.total
        runs = (len(prefix.tokens), response_tokens)
        if not cache.footprint.blocks_for(*runs).fit_in(total):
            raise ValueError(
                f"a prompt of {len(prefix.tokens) + 1} tokens and a response of {response_tokens} "
                f"can never fit in {total}"
            )
        cache.widen_tables(pages_for(cache.page_size, *runs))
