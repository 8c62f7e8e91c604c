"""The engine's batches on the real ops, against the whole context in plain float64 torch."""

from functools import partial

import pytest
import torch
from torch.nn.functional import conv1d, normalize, pad, silu

from megatron_rl.engine.batches import DecodeBatch, MixedBatch, bucket, decode_inputs, table_width
from megatron_rl.engine.cache import KVCache
from megatron_rl.engine.capacity import KeysAndValues, Latents
from megatron_rl.engine.engine import Engine
from megatron_rl.engine.graphs import Graphs
from megatron_rl.engine.sequences import Turn
from megatron_rl.ops.delta_states import DeltaInputs, DeltaShape
from megatron_rl.ops.varlen_attention import Softmax
from tests.engine.hashing_model import Rules

VOCABULARY, HEADS, SCALE = 50, 2, 0.3
DELTA = DeltaShape(1, HEADS, 8, 8, 4)
RANDOM = torch.Generator().manual_seed(0)
FEATURES = torch.randn(VOCABULARY, 3, HEADS, 48, generator=RANDOM)
SINKS, TAPS = torch.tensor([0.5, 2.0]), torch.randn(DELTA.channels, 4, generator=RANDOM)


def layers_of(batch, shapes):
    """Returns a number for each token, to which every layer adds its results."""
    query, key, value = FEATURES[batch.tokens].unbind(1)
    results = []
    for layer, shape in enumerate(shapes):
        if isinstance(shape, DeltaShape):
            mixed = query[:, 0, : DELTA.channels].contiguous()
            decay, strength = -key[..., 0].abs() / 20, value[..., 0].sigmoid()
            results.append(batch.recur(layer, DeltaInputs(mixed, decay, strength, TAPS, shape)))
        elif isinstance(shape, Latents):
            latent = key[:, :1].contiguous()
            parts = [query.contiguous(), latent, latent[..., :32]]
            results.append(batch.attend(layer, *parts, Softmax(SCALE)))
        else:
            parts = [t[..., :16].contiguous() for t in (query, key, value)]
            results.append(batch.attend(layer, *parts, Softmax(SCALE, shape.window, SINKS)))
    return sum(result.flatten(1).sum(1) for result in results)


class WholeContext:
    def __init__(self, tokens):
        self.tokens = torch.tensor(tokens)

    def attend(self, layer, query, key, value, softmax):
        scale, window, sinks = softmax
        query, key, value = (t.double().transpose(0, 1) for t in (query, key, value))
        age = torch.arange(len(self.tokens))[:, None] - torch.arange(len(self.tokens))
        weights = (query @ key.mT * scale).exp() * ((age >= 0) & (age < (window or 10**9)))
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        return (weights / total @ value).transpose(0, 1)

    def recur(self, layer, inputs):
        mixed, decay, strength, taps = (t.double() for t in inputs[:4])
        mixed = silu(conv1d(pad(mixed.T, (3, 0)), taps[:, None], groups=len(taps))).T
        state, results = torch.zeros(HEADS, 8, 8).double(), []
        for row, kept, rate in zip(mixed, decay.exp(), strength, strict=True):
            query, key = normalize(row[:16].view(2, 8))
            state = kept[:, None, None] * state
            error = rate[:, None] * (row[16:].view(HEADS, 8) - key @ state)
            state = state + key[:, None] * error[:, None]
            results.append(query @ state / 8**0.5)
        return torch.stack(results)


class RealOps:
    """Draws its tokens from the noise, and reports the layers' number as their log-probability."""

    depth, ahead = 1, 1

    def __init__(self, shapes, cache):
        self.shapes, self.cache, self.graphs = shapes, cache, Graphs()

    def run(self, prefill, sequences):
        if not sequences:
            layers_of(prefill, self.shapes)
            return lambda: ([], [], [])
        inputs = decode_inputs(sequences, bucket(len(sequences)))
        width = table_width(inputs, self.cache)
        step, inputs = partial(self._step, width, prefill), torch.tensor(inputs)
        drawn, numbers = step(inputs) if prefill else self.graphs.run(step, width, inputs)
        return lambda: (drawn.tolist(), numbers.tolist(), [])

    def _step(self, width, prefill, inputs):
        batch = DecodeBatch.of(inputs, self.cache, width)
        drawn = batch.keys[:, 0] % VOCABULARY
        batch.remember(drawn)
        return drawn, layers_of(MixedBatch(batch, prefill) if prefill else batch, self.shapes)


@pytest.mark.parametrize(
    "shapes",
    [[KeysAndValues(HEADS, 16, 7), DELTA, KeysAndValues(HEADS, 16)], [Latents(32, 16)], [DELTA]],
    ids=["window, delta and full", "latents", "delta"],
)
@torch.inference_mode()
def test_recorded_steps_in_a_small_cache_that_moves_match_the_whole_context(shapes):
    cache = KVCache(shapes, torch.float32, 4, torch.device("cpu"))
    runner = RealOps(shapes, cache)
    engine, turn = Engine(runner, cache, Rules(eos_ids=()), 4), Turn(max_new_tokens=36)
    prompts, blocks = (
        [tuple(range(40))] * 2 + [(7,), (3, 4)],
        cache.footprint.blocks_for(39, 36, 36),
    )
    engine.allocate_cache(blocks)
    sequences = [engine.submit(p, turn, sample_id=n, seed=0) for n, p in enumerate(prompts)]
    for _ in range(40):
        engine.step()
    in_the_way = cache.layers
    engine.allocate_cache(blocks)
    del in_the_way
    if not cache.is_read_in_place:
        runner.graphs.clear()
    while engine.has_work:
        engine.step()
    for prompt, sequence in zip(prompts, sequences, strict=True):
        expected = layers_of(WholeContext([*prompt, *sequence.response[:-1]]), shapes)
        assert sequence.log_probs == pytest.approx(expected[len(prompt) - 1 :].tolist(), abs=1e-4)
