from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.engine.cache import CacheShape, KVCache
from megatron_rl.engine.decoding import run_to_end
from megatron_rl.engine.scheduler import Scheduler, pages_to_run
from megatron_rl.engine.sequences import Request

MODULUS = 23


class SummingRunner:
    """A model whose next token is the sum of every token that the cache shows it."""

    def __init__(self, depth):
        self.depth = depth
        self.in_flight = 0
        self.busy = Counter()
        self.prefilled = 0
        self.sizes = []

    def prefill(self, batch, prefixes):
        batch.cache.layers[0][0][batch.slots] = batch.tokens.double()[:, None, None]
        self.prefilled += len(batch.tokens)
        return self._pending([])

    def decode(self, batch, rollouts):
        stored, drawn = batch.cache.layers[0][0][:, :, 0, 0], []
        for token, position, pages, fills in zip(
            batch.tokens, batch.positions, batch.pages, batch.fills, strict=True
        ):
            spans = [stored[page, :fill] for page, fill in zip(pages, fills, strict=True) if fill]
            spans[-1][-1] = token
            assert sum(map(len, spans)) == position + 1
            drawn.append([float(torch.cat(spans).sum() % MODULUS), 0.0])
        self.sizes.append(len(rollouts))
        return self._pending(drawn)

    def _pending(self, result):
        self.in_flight += 1
        self.busy[self.in_flight] += 1

        def wait():
            self.in_flight -= 1
            return result

        return wait


def run(requests, pages, max_running, lanes, is_stop=lambda tokens: tokens[-1] == 0):
    scheduler = Scheduler(
        requests, pages=pages, max_running=max_running, lanes=lanes, is_stop=is_stop
    )
    runner = SummingRunner(lanes)
    cache = KVCache(CacheShape(1, 1, 1, torch.float64), pages, torch.device("cpu"))
    run_to_end(scheduler, runner, cache, seed=0)
    return scheduler.rollouts, runner


PROMPTS = [tuple(range(1, length + 1)) for length in (1, 2, 16, 17, 18, 40)]


@given(
    st.lists(st.tuples(st.sampled_from(PROMPTS), st.integers(1, 35)), min_size=1, max_size=12),
    st.integers(0, 12),
    st.integers(1, 8),
    st.integers(1, 4),
)
def test_any_cache_size_and_depth_gives_each_request_its_own_context(rows, spare, running, lanes):
    requests = [Request(place, *row) for place, row in enumerate(rows)]
    pages = max(r.prefix_pages + r.own_pages for r in requests) + spare
    rollouts, runner = run(requests, pages, running, lanes)
    for request, rollout in zip(requests, rollouts, strict=True):
        expected = []
        while len(expected) < request.max_new_tokens and expected[-1:] != [0]:
            expected.append((sum(request.prompt) + sum(expected)) % MODULUS)
        assert rollout.tokens == expected
        assert rollout.finish_reason == ("stop" if expected[-1] == 0 else "length")
    assert runner.prefilled == sum(len(prompt) - 1 for prompt in {row[0] for row in rows})
    assert max(runner.sizes) <= running and max(runner.busy) <= lanes and runner.in_flight == 0


def test_the_pipeline_stays_full():
    requests = [Request(place, PROMPTS[place % 4], 30) for place in range(16)]
    _, runner = run(requests, pages_to_run(requests, 256), 256, 4, is_stop=lambda tokens: False)
    assert runner.busy[4] > 0.95 * runner.busy.total()


def test_a_waiting_request_takes_a_finished_ones_place_at_once():
    requests = [Request(place, (5,), length) for place, length in enumerate([9, 3, 3, 3])]
    _, runner = run(requests, 8, 2, 1, is_stop=lambda tokens: False)
    assert runner.sizes == [2] * 9


def test_a_request_that_can_never_fit_is_not_queued_for_ever():
    with pytest.raises(ValueError, match="never fit"):
        run([Request(0, PROMPTS[-1], 20)], 4, 1, 1)
