"""The engine's scheduling, with a model so simple that any wrong page shows in its tokens."""

import math
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_rl.engine import scheduler
from megatron_rl.engine.batches import DecodeBatch, PrefillBatch, bucket, decode_inputs
from megatron_rl.engine.blocks import BlockManager, pages_for, pages_to_run
from megatron_rl.engine.cache import CacheShape, KVCache
from megatron_rl.engine.engine import Engine
from megatron_rl.engine.sequences import Turn
from tests.support.noise import noise_keys

MODULUS, PAGE, SEED = 47, 16, 5
PROMPTS = [tuple(range(length, 2 * length)) for length in (1, 2, 16, 17, 18, 40)]


def next_token(context, key):
    """Depends on every token, on their order and on the noise."""
    return (sum(place * token for place, token in enumerate(context, 1)) + key) % MODULUS


class Rules:
    def __init__(self, eos_ids=(0,)):
        self.eos_ids = eos_ids

    def is_stop(self, tokens, stop):
        return str(tokens[-1]) in stop


class HashingRunner:
    """Stores each token as its key, and draws from what the page tables show it."""

    def __init__(self, cache, depth, ahead):
        self.cache, self.depth, self.ahead = cache, depth, ahead
        self.in_flight = 0
        self.busy = Counter()
        self.sizes = []
        self.chunk_tokens = []

    def prefill(self, chunks):
        batch = PrefillBatch.of(chunks, self.cache)
        self._store_and_read(batch)
        self.chunk_tokens.append(len(batch.tokens))
        return self._pending(([], []))

    def decode(self, sequences):
        inputs = torch.from_numpy(decode_inputs(sequences, bucket(len(sequences))))
        batch = DecodeBatch.of(inputs, self.cache, self.cache.table.shape[1])
        keys = batch.keys[:, 0].tolist()
        drawn = list(map(next_token, self._store_and_read(batch), keys))
        batch.remember(torch.tensor(drawn))
        for row, siblings in enumerate(batch.spans.rows[: len(sequences), 5].tolist()):
            assert siblings == sum(s.prefix is sequences[row].prefix for s in sequences[:row])
        self.sizes.append(len(sequences))
        return self._pending((drawn, [-1.0] * len(drawn)))

    def _store_and_read(self, batch):
        stored, contexts, written = self.cache.layers[0].keys.view(-1), [], []
        for slot, shared, cached, first, count, _ in batch.spans.rows.tolist():
            own = PAGE * math.ceil(shared / PAGE) + torch.arange(cached + count)
            places = torch.cat([torch.arange(shared), own])
            places = batch.spans.table[slot, places // PAGE] * PAGE + places % PAGE
            assert batch.positions[first + count - 1] == len(places) - 1
            stored[places[-count:]] = batch.tokens[first : first + count].double()
            written += {int(place) // PAGE for place in places[-count:]} - {0}
            contexts.append(places)
        assert len(set(written)) == len(written), "a page has two writers"
        return [stored[places].long().tolist() for places in contexts]

    def _pending(self, result):
        self.in_flight += 1
        self.busy[self.in_flight] += 1

        def wait():
            self.in_flight -= 1
            return result

        return wait


def open_engine(pages, max_running, depth=1, ahead=0, eos_ids=(0,)):
    cache = KVCache(CacheShape(1, 1, 1, torch.float64), max_running, torch.device("cpu"))
    runner = HashingRunner(cache, depth, ahead)
    engine = Engine(runner, cache, Rules(eos_ids), max_running)
    engine.allocate_cache(pages)
    return engine, runner


def submit(engine, prompt, limit, sample_id):
    return engine.submit(prompt, Turn(max_new_tokens=limit), sample_id=sample_id, seed=SEED)


def drain(engine):
    finished = []
    for _ in range(20_000):
        if not engine.has_work:
            return finished
        finished += engine.step()
    raise AssertionError("a request never ends")


def plain_turn(prompt, response, turn, sample_id):
    """Returns the response after one more turn, and why that ended."""
    response = list(response)
    for _ in range(turn.max_new_tokens):
        key = int(noise_keys(SEED, [sample_id], [len(response)])[0, 0])
        response.append(next_token([*prompt, *response], key))
        if response[-1] == 0 or str(response[-1]) in turn.stop:
            return response, "stop"
    return response, "length"


def check_pages(engine, sequences):
    blocks = engine.scheduler.blocks
    prefixes = {sequence.prefix for sequence in sequences}
    taken = [page for owner in (*sequences, *prefixes) for page in owner.pages]
    assert sorted(taken + blocks._unused) == list(range(1, blocks.total + 1)), "a page is lost"
    held = {sequence.prefix for sequence in sequences if sequence.pages}
    assert blocks.free == blocks.total - sum(len(owner.pages) for owner in (*sequences, *held))


TURNS = st.builds(
    Turn,
    max_new_tokens=st.integers(1, 35),
    stop=st.sampled_from([(), ("3", "7")]),
    keeps_pages=st.booleans(),
)
PICK = st.integers(0, 20)
ACTIONS = st.one_of(
    st.tuples(st.just("submit"), st.sampled_from(PROMPTS), TURNS, st.integers(1, 4)),
    st.tuples(st.just("step"), st.integers(1, 60)),
    st.tuples(st.just("extend"), PICK, st.lists(st.integers(1, 40), max_size=20), TURNS),
    st.tuples(st.just("abort"), PICK),
    st.tuples(st.just("new weights")),
)
PIPELINES = st.sampled_from([(1, 0), (1, 1), (2, 0), (4, 0)])


def play(actions, pages, max_running, pipeline):
    """Checks the pages after every step, and each turn's tokens as it ends."""
    engine, runner = open_engine(pages, max_running, *pipeline)
    prompts, expected, idle = {}, {}, []

    def step():
        for sequence in engine.step():
            assert (sequence.response, sequence.finish_reason) == expected.pop(sequence)
            assert len(sequence.log_probs) == len(sequence.response)
            idle.append(sequence)
        check_pages(engine, prompts)

    for name, *arguments in actions:
        if name == "submit":
            prompt, turn, copies = arguments
            for sample_id in range(len(prompts), len(prompts) + copies):
                sequence = engine.submit(prompt, turn, sample_id=sample_id, seed=SEED)
                prompts[sequence] = prompt
                expected[sequence] = plain_turn(prompt, [], turn, sample_id)
        elif name == "step":
            for _ in range(arguments[0]):
                step()
        elif name == "extend" and idle:
            (pick, given, turn), sequence = arguments, idle[arguments[0] % len(idle)]
            so_far = sequence.response + given
            if 3 + pages_for(PAGE, len(so_far) + turn.max_new_tokens) <= pages:
                engine.extend(idle.pop(pick % len(idle)), given, turn)
                expected[sequence] = plain_turn(prompts[sequence], so_far, turn, sequence.sample_id)
        elif name == "abort" and (known := [*expected, *idle]):
            engine.abort(sequence := known[arguments[0] % len(known)])
            expected.pop(sequence, None)
        elif name == "new weights":
            engine.allocate_cache(pages)
            assert not any(s.pages or s.cached or s.prefix.cached for s in prompts)
    for _ in range(20_000):
        if engine.has_work:
            step()
    assert not expected and not engine.has_work, "a request never ends"
    for sequence in idle:
        engine.abort(sequence)
    assert engine.scheduler.blocks.free == pages
    assert max(runner.sizes, default=0) <= max_running and runner.in_flight == 0
    return engine.scheduler.counts


@settings(max_examples=200)
@given(
    st.lists(ACTIONS, min_size=4, max_size=16),
    st.integers(6, 14),
    st.integers(1, 8),
    PIPELINES,
    st.sampled_from([5, 4096]),
)
def test_no_page_leaks_or_has_two_writers_and_every_request_ends(
    actions, pages, max_running, pipeline, chunk
):
    with patch.object(scheduler, "PREFILL_TOKENS", chunk):
        play(actions, pages, max_running, pipeline)


CROWD = [("submit", prompt, Turn(max_new_tokens=35, keeps_pages=True), 4) for prompt in PROMPTS]


@pytest.mark.parametrize("pipeline", [(1, 0), (1, 1), (3, 0)])
def test_a_crowded_cache_preempts_and_changes_no_token(pipeline):
    assert play(CROWD, 9, 8, pipeline).preemptions > 0


def leak(blocks, sequence):
    sequence.pages, sequence.cached = [], 0


def give_away_twice(blocks, sequence, own_tokens, grow=BlockManager.grow):
    grow(blocks, sequence, own_tokens)
    sequence.pages[-1] = 1


@pytest.mark.parametrize(("method", "fault"), [("take_back", leak), ("grow", give_away_twice)])
def test_the_checks_find_a_planted_fault(method, fault):
    with patch.object(BlockManager, method, fault), pytest.raises(AssertionError, match="a page"):
        play(CROWD, 9, 8, (1, 0))


@pytest.mark.parametrize("max_running", [1, 3, 256])
def test_with_room_to_spare_each_prompt_is_prefilled_once(max_running):
    prompts = [prompt for prompt in PROMPTS for _ in range(4)]
    engine, _ = open_engine(pages_to_run(PAGE, prompts, 35, max_running), max_running)
    for place, prompt in enumerate(prompts):
        submit(engine, prompt, 35, place)
    drain(engine)
    counts = engine.scheduler.counts
    assert counts.prefill_tokens == sum(len(prompt) - 1 for prompt in PROMPTS)
    assert (counts.peak_running, counts.preemptions) == (min(max_running, 24), 0)


def test_a_long_prompt_is_prefilled_in_chunks():
    engine, runner = open_engine(700, 2)
    submit(engine, (1,) * 10_001, 1, 0)
    drain(engine)
    assert runner.chunk_tokens == [4096, 4096, 1808]


@pytest.mark.parametrize(("keeps_pages", "computed"), [(True, 3), (False, 23)])
def test_a_next_turn_computes_only_what_was_added(keeps_pages, computed):
    engine, runner = open_engine(20, 2, eos_ids=())
    turn = Turn(max_new_tokens=20, keeps_pages=keeps_pages)
    sequence = engine.submit(PROMPTS[-1], turn, sample_id=0, seed=SEED)
    with pytest.raises(ValueError, match="has not finished"):
        engine.extend(sequence, [1], turn)
    drain(engine)
    engine.extend(sequence, [1, 2, 3], turn)
    drain(engine)
    assert runner.chunk_tokens == [39, computed]
    assert [math.isnan(p) for p in sequence.log_probs] == [False] * 20 + [True] * 3 + [False] * 20


@pytest.mark.parametrize(("depth", "ahead"), [(4, 0), (1, 1)])
def test_the_device_always_has_a_next_batch(depth, ahead):
    engine, runner = open_engine(100, 256, depth, ahead, eos_ids=())
    for place in range(16):
        submit(engine, PROMPTS[place % 4], 60, place)
    drain(engine)
    assert runner.busy[depth + ahead] > 0.95 * runner.busy.total()


def test_a_waiting_request_takes_a_finished_ones_place_at_once():
    engine, runner = open_engine(8, 2, eos_ids=())
    for place, limit in enumerate([9, 3, 3, 3]):
        submit(engine, (5,), limit, place)
    drain(engine)
    assert runner.sizes == [2] * 9


def test_a_request_that_can_never_fit_is_not_queued_for_ever():
    engine, _ = open_engine(4, 1)
    with pytest.raises(ValueError, match="never fit"):
        submit(engine, PROMPTS[-1], 20, 0)
    submit(engine, PROMPTS[-1], 16, 0)
    engine.free_cache()
    with pytest.raises(RuntimeError, match="no cache"):
        engine.step()
