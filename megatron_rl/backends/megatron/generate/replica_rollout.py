"""Passes a feed's requests to one replica's engine, and what that samples back."""

from collections.abc import Iterable

from megatron_rl.backends.megatron.generate.generation import GenerationRunner
from megatron_rl.engine.engine import Engine
from megatron_rl.engine.feed import Feed, Request
from megatron_rl.engine.sequences import Sequence
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Routes


class ReplicaRollout:
    """Every method is collective over the replica."""

    def __init__(self, feed: Feed, engine: Engine, runner: GenerationRunner) -> None:
        self._feed, self._engine, self._runner = feed, engine, runner
        self._open: dict[int, Sequence] = {}
        self._keys: dict[Sequence, int] = {}  # Of those in the middle of a turn.
        self._routed: dict[int, Sequence] = {}  # Every stage has a part of their routes.

    def submit(self, requests: Iterable[Request]) -> None:
        engine = self._engine
        for key, tokens, turn, sample_id, seed in requests:
            if turn is None:
                engine.abort(self._open.pop(key))
                continue
            if sequence := self._open.get(key):
                engine.extend(sequence, tokens, turn)
            else:
                sequence = engine.submit(tokens, turn, sample_id=sample_id, seed=seed)
            self._keys[sequence] = key
            if turn.keeps_pages:
                self._open[key] = sequence
            if self._runner.routes:
                self._routed[key] = sequence

    def advance(self) -> None:
        """Makes exactly one pass, or one vote on a pass, as replicas that share experts must."""
        engine, feed = self._engine, self._feed
        self.submit(feed.arrivals("not at all"))
        started = engine.batches_started
        while engine.has_work and engine.batches_started == started:
            for done in engine.step():
                turn = slice(done.turn_start, None)
                feed.deliver(self._keys.pop(done), done.response[turn], done.log_probs[turn])
        if engine.batches_started == started and not self._runner.serve_experts_once():
            self.submit(feed.arrivals("briefly"))

    def routes(self, stages: Ranks) -> dict[int, Routes]:
        if not (log := self._runner.routes):
            return {}
        found = log.routes_of(list(self._routed.values()), stages)
        log.clear()
        return dict(zip(self._routed, found, strict=True))
