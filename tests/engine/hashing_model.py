"""A model so simple that any wrong page or state shows in its tokens, and an engine around it."""

from collections import Counter

import numpy as np
import torch

from megatron_rl.engine.batches import DecodeBatch, bucket, decode_inputs
from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.capacity import STATES, KeysAndValues, kind_of
from megatron_rl.engine.engine import Engine
from megatron_rl.ops.delta_states import NO_STATE, DeltaShape, StateRun

MODULUS, PAGE = 47, 16
FULL, RECURRENT = KeysAndValues(1, 1), DeltaShape(1, 1, 1, 1, 2)


def windowed(window):
    return KeysAndValues(1, 1, window)


def weigh(tokens):
    return sum(place * token for place, token in enumerate(tokens, 1))


def fold(state, tokens):
    for token in tokens:
        state = (31 * state + token + 1) % 1_000_003
    return state


def next_token(shapes, context, key):
    """Depends on every token that a layer sees, on their order and on the noise."""
    hashes = [
        fold(0, context) if shape == RECURRENT else weigh(context[-(shape.window or 0) :])
        for shape in shapes
    ]
    return (sum(hashes) + key) % MODULUS


class Rules:
    def __init__(self, eos_ids=(0,)):
        self.eos_ids = eos_ids

    def is_stop(self, tokens, stop):
        return str(tokens[-1]) in stop


class HashingRunner:
    """Stores each token as its key or folds it into its state, and draws from what it finds."""

    def __init__(self, shapes, cache, depth, ahead):
        self.shapes, self.cache, self.depth, self.ahead = shapes, cache, depth, ahead
        self.in_flight = self.passes = 0
        self.busy = Counter()
        self.sizes = []
        self.chunk_tokens = []

    def run(self, prefill, sequences):
        """A layer takes the chunks and then the rows, and no layer reads another's cache."""
        self.passes += 1
        if prefill:
            self._forward(prefill, prefill.runs)
            self.chunk_tokens.append(len(prefill.tokens))
        return self._decode(sequences) if sequences else self._pending(([], [], []))

    def _decode(self, sequences):
        inputs = torch.from_numpy(decode_inputs(sequences, bucket(len(sequences))))
        batch = DecodeBatch.of(inputs, self.cache, self.cache.width)
        runs = [
            StateRun(1, *pair) for pair in zip(*(s.tolist() for s in batch.states), strict=True)
        ]
        targets = {run.target for run in runs}
        assert all(run.source == run.target or run.source not in targets for run in runs)
        assert all(run[1:] == (NO_STATE, 0) for run in runs[len(sequences) :])
        drawn = (self._forward(batch, runs) + batch.keys[:, 0].numpy()) % MODULUS
        batch.remember(torch.tensor(drawn))
        for row, siblings in enumerate(inputs[: len(sequences), 5].tolist()):
            assert siblings == sum(s.prefix is sequences[row].prefix for s in sequences[:row])
        self.sizes.append(len(sequences))
        return self._pending((drawn.tolist(), [-1.0] * len(drawn), []))

    def _forward(self, batch, runs):
        """Returns the sum of the layers' hashes for each span."""
        hashes = [
            self._recur(batch, layer, runs) if kind == STATES else self._attend(batch, layer)
            for layer, kind in enumerate(map(kind_of, self.shapes))
        ]
        return np.sum(hashes, axis=0)

    def _attend(self, batch, layer):
        """As the kernels do, it stores all the tokens before it reads any."""
        shape, stored = self.shapes[layer], self.cache.layers[layer].keys.view(-1).numpy()
        spans, seen, written = batch.spans[kind_of(shape)], [], []
        for slot, shared, cached, first, count, _ in spans.rows.tolist():
            own = -(-shared // PAGE) * PAGE + np.arange(cached + count)
            places = np.concatenate([np.arange(shared), own])
            assert batch.positions[first + count - 1] == len(places) - 1
            places = places[-(shape.window + count - 1) :] if shape.window else places
            places = spans.table.numpy()[slot, places // PAGE] * PAGE + places % PAGE
            assert len(set(places.tolist())) == len(places), "a page is in a window twice"
            stored[places[-count:]] = batch.tokens[first : first + count].numpy()
            written += set((places[-count:] // PAGE).tolist()) - {0}
            seen.append((places, stored[places]))
        assert len(set(written)) == len(written), "a page has two writers"
        assert all(
            places[-1] < PAGE or (stored[places] == found).all() for places, found in seen
        ), "a page is written while another span reads it"
        return [weigh(found[-(shape.window or 0) :].astype(int).tolist()) for _, found in seen]

    def _recur(self, batch, layer, runs):
        states, hashes = self.cache.layers[layer].matrices.view(-1).numpy(), []
        written = [run.target for run in runs if run.target]
        assert len(set(written)) == len(written), "a state has two writers"
        for run, tokens in zip(runs, batch.tokens.split([r.tokens for r in runs]), strict=True):
            before = 0 if run.source == NO_STATE else int(states[run.source])
            hashes.append(fold(before, tokens.tolist()))
            states[run.target] = hashes[-1]
        return hashes

    def _pending(self, result):
        self.in_flight += 1
        self.busy[self.in_flight] += 1

        def wait():
            self.in_flight -= 1
            return result

        return wait


def open_cache(shapes, max_running=1, stage=slice(None)):
    """In float64, the cache has the references' layout."""
    return KVCache(shapes, torch.float64, max_running, torch.device("cpu"), stage)


def open_engine(blocks, max_running, depth=1, ahead=0, eos_ids=(0,), shapes=(FULL,)):
    cache = open_cache(shapes, max_running)
    runner = HashingRunner(shapes, cache, depth, ahead)
    engine = Engine(runner, cache, Rules(eos_ids), max_running)
    engine.allocate_cache(blocks)
    return engine, runner
