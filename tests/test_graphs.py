"""A decode step that is recorded once and replayed."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import SamplingParams
from megatron_rl.engine.batches import _bucket
from megatron_rl.engine.graphs import Graphs
from megatron_rl.samples import make_groups
from tests.support import batches
from tests.support.backend import LAYOUTS, open_backend
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.megatron

SAMPLING = SamplingParams(max_new_tokens=40, temperature=0.8, top_p=0.9, top_k=50)


def before_and_after_a_sync(folder, flags):
    with open_backend(folder, "--update-weights-interval=2", *flags) as (backend, _):
        decoder, seen = backend.generator._decoder, []
        for version in range(2):
            backend.sync_weights(version)
            for decoder._graphed in (True, False):
                with patch.object(decoder.model, "forward", wraps=decoder.model.forward) as python:
                    samples = backend.generate(make_groups(batches.prompts(), 3), SAMPLING)
                seen.append((samples, python.call_count))
            for parameter in backend.model.parameters():
                parameter.data.mul_(1.1)
        return seen


@pytest.mark.parametrize(
    ("layout", "precision", "kernels"),
    [
        ("one", "--bf16", "1"),
        ("one", "--bf16", "0"),
        pytest.param("tp2_pp2", "--fp32", "1", marks=pytest.mark.slow),
        ("tp2", "--fp32", "0"),
    ],
)
def test_graphed_and_eager_decoding_give_the_same(tiny, layout, precision, kernels, device):
    ranks, flags = LAYOUTS[layout]
    options = {"device": device, "env": {"MEGATRON_RL_KERNELS": kernels}}
    seen = on_ranks(ranks, before_and_after_a_sync, tiny("qwen3"), [*flags, precision], **options)
    for (graphed, few_calls), (eager, calls) in (seen[:2], seen[2:]):
        assert graphed == eager and few_calls < 0.75 * calls
    assert [s.response_tokens for s in seen[0][0]] != [s.response_tokens for s in seen[2][0]]


def trace_with_fake_tensors(folder, reads_back):
    """They have no values, so a shape that depends on one, or a read, raises."""
    from torch._subclasses import fake_tensor

    from megatron_rl.backends.megatron import pipeline
    from megatron_rl.engine.batches import DecodeBatch
    from megatron_rl.engine.cache import KVCache
    from megatron_rl.engine.sequences import Prefix, Request, Rollout

    if reads_back:
        pipeline.sample = lambda logits, *_: logits[logits > 0]
    with open_backend(folder) as (backend, _), torch.no_grad():
        decoder = backend.generator._decoder
        cache = KVCache(decoder._cache_shape, 4, torch.device("cpu"))
        runner = pipeline.GenerationRunner(
            decoder.model, decoder._topology, cache, SAMPLING, graphed=False, keeps_routes=False
        )
        batch = DecodeBatch.of(
            [Rollout(Request(0, (1, 2), 4), Prefix((1,), 1, [0]), [1])] * 3, cache, 0
        )
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            cache.layers = [tuple(map(mode.from_tensor, pair)) for pair in cache.layers]
            try:
                return tuple(runner.step(*map(mode.from_tensor, batch.tensors), None).shape)
            except fake_tensor.DynamicOutputShapeException:
                return "dynamic"


@pytest.mark.parametrize(("reads_back", "expected"), [(False, (4, 2)), (True, "dynamic")])
def test_the_step_that_a_gpu_runs_is_static(tiny, reads_back, expected):
    env = {"MEGATRON_RL_KERNELS": "0"}
    assert on_ranks(1, trace_with_fake_tensors, tiny("qwen3"), reads_back, env=env) == expected


def test_a_tape_refuses_a_step_that_reads_back():
    graphs = Graphs(lambda x: x * x.sum().item())
    graphs(torch.ones(2))
    with pytest.raises(RuntimeError, match="reads a tensor back"):
        graphs(torch.ones(2))


@given(st.integers(1, 5000))
def test_a_bucket_wastes_little(rows):
    assert rows <= _bucket(rows, 8) <= max(rows + 7, 1.25 * rows)
    assert len({_bucket(size, 8) for size in range(1, 257)}) == 19
