"""A decode step that is recorded once and replayed."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import SamplingParams
from megatron_rl.engine.batches import bucket, decode_inputs
from megatron_rl.engine.capacity import Blocks
from megatron_rl.engine.graphs import Graphs, Tape
from megatron_rl.ops.native import cpu_kernels
from megatron_rl.samples import make_groups
from tests.support import batches
from tests.support.backend import LAYOUTS, open_backend
from tests.support.marks import slow
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.megatron

SAMPLING = SamplingParams(max_new_tokens=40, temperature=0.8, top_p=0.9, top_k=50)


def before_and_after_a_sync(folder, flags):
    with open_backend(folder, "--update-weights-interval=2", *flags) as (backend, _):
        generator, seen = backend.generator, []
        for version in range(2):
            backend.sync_weights(version)
            for generator.runner.graphed in (True, False):
                with patch.object(
                    generator.model, "forward", wraps=generator.model.forward
                ) as python:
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
        slow("tp2", "--fp32", "0"),
    ],
)
# Its rollouts are too long for Triton's interpreter.
@pytest.mark.pretend(only=lambda kernels, **_: kernels == "0")
def test_graphed_and_eager_decoding_give_the_same(tiny, layout, precision, kernels, device):
    ranks, flags = LAYOUTS[layout]
    options = {"device": device, "env": {"MEGATRON_RL_KERNELS": kernels}}
    seen = on_ranks(ranks, before_and_after_a_sync, tiny("qwen3"), [*flags, precision], **options)
    for (graphed, few_calls), (eager, calls) in (seen[:2], seen[2:]):
        assert graphed == eager and few_calls < 0.75 * calls
    assert [s.response_tokens for s in seen[0][0]] != [s.response_tokens for s in seen[2][0]]


def rollouts_of_the_same_shapes(folder, flags):
    """Between them the cache is freed, its memory is taken, and the weights change and move."""
    with open_backend(folder, "--fp32", *flags) as (backend, _):
        generator, seen, in_the_way = backend.generator, [], []
        generator.info.codec.eos_ids = frozenset()
        prompts = make_groups(batches.prompts()[3:4], 3)
        addresses, allocate = set(), generator.cache.allocate

        def allocate_elsewhere(blocks):
            allocate(blocks)
            addresses.add(generator.cache.layers[0].keys.data_ptr())
            in_the_way.extend(layer.keys for layer in generator.cache.layers)

        generator.cache.allocate = allocate_elsewhere
        for version in range(3):
            backend.sync_weights(version)
            before, results = generator.runner.graphs.captures, []
            for generator.runner.graphed in (False, True):
                results.append(
                    backend.generate(
                        prompts, replace(SAMPLING, max_new_tokens=2, top_k=-1, top_p=0)
                    )
                )
            seen.append((generator.runner.graphs.captures - before, *results))
            for parameter in backend.model.parameters():
                parameter.data = parameter.data * 1.1 if version else parameter.data.mul_(1.1)
        assert len(addresses) == 6
        return seen


@pytest.mark.parametrize(
    ("family", "layout", "kernels"),
    [
        ("qwen3", "one", "1"),
        ("qwen3", "pp2", "1"),
        pytest.param("mixtral", "ep2", "triton", marks=[pytest.mark.triton, pytest.mark.slow]),
    ],
)
def test_graphs_last_until_the_weights_move(tiny, family, layout, kernels, device):
    ranks, flags = LAYOUTS[layout]
    options = {"device": device, "env": {"MEGATRON_RL_KERNELS": kernels}}
    seen = on_ranks(ranks, rollouts_of_the_same_shapes, tiny(family), flags, **options)
    first, second, after_a_move = (captures for captures, *_ in seen)
    assert first > 0 and second == 0 and after_a_move == first
    assert all(graphed == eager for _, eager, graphed in seen)
    assert seen[0][1] != seen[1][1]


def graphs_while_annealing(folder):
    with open_backend(folder, "--fp32") as (backend, _):
        backend.sync_weights(0)
        backend.generator.info.codec.eos_ids = frozenset()
        graphs, seen = backend.generator.runner.graphs, []
        for temperature in (0.9, 0.8, 0.7, 0.6, 0.7, 0.5, 0.9):
            params = SamplingParams(max_new_tokens=2, temperature=temperature)
            backend.generate(make_groups(batches.prompts()[3:4], 3), params)
            seen.append((len(graphs), graphs.captures))
        return seen


def test_only_the_latest_sampling_settings_keep_their_graphs(tiny):
    seen = on_ranks(1, graphs_while_annealing, tiny("qwen3"))
    assert seen == [(1, 1), (2, 2), (3, 3), (3, 4), (3, 4), (3, 5), (3, 6)]


def trace_with_fake_tensors(folder, reads_back):
    """They have no values, so a shape that depends on one, or a read, raises."""
    from torch._subclasses import fake_tensor

    from megatron_rl.backends.megatron.generate import model_runner

    if reads_back:
        model_runner.sample = lambda logits, *_: logits[logits > 0]
    with open_backend(folder) as (backend, _), torch.no_grad():
        generator = backend.generator
        cache, generator.runner.params = generator.cache, SAMPLING
        cache.allocate(Blocks(4))
        inputs = torch.from_numpy(decode_inputs([], 4))
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            cache.last_drawn = mode.from_tensor(cache.last_drawn)
            for layer in cache.layers:
                layer.keys, layer.values = map(mode.from_tensor, (layer.keys, layer.values))
            try:
                return tuple(generator.runner.step(1, mode.from_tensor(inputs), None)[0].shape)
            except fake_tensor.DynamicOutputShapeException:
                return "dynamic"


@pytest.mark.parametrize(("reads_back", "expected"), [(False, (4, 2)), (True, "dynamic")])
def test_the_step_that_a_gpu_runs_is_static(tiny, reads_back, expected):
    env = {"MEGATRON_RL_KERNELS": "0"}
    assert on_ranks(1, trace_with_fake_tensors, tiny("qwen3"), reads_back, env=env) == expected


def test_a_tape_refuses_a_step_that_reads_back():
    with pytest.raises(RuntimeError, match="reads a tensor back"):
        Graphs().run(lambda x: (x * x.sum().item(),), None, torch.ones(2))


@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    st.lists(st.integers(1, 12), min_size=4, max_size=4),
    st.permutations(range(4)) | st.just(range(4)),
    st.lists(st.sampled_from([slice(None), slice(-2, None), slice(0, None, 2)]), max_size=4),
)
def test_a_tape_copies_and_adds_as_torch_does(dtype, shape, order, parts):
    def step(x, y):
        first, second = (tensor[tuple(parts)].permute(*order) for tensor in (x + 1, y))
        sums = first.contiguous().add_(second.contiguous()).add_(second)
        return sums, (sums + 1).add_(y.flatten()[:1]).add_(1).add_(sums, alpha=2)

    graphs, (first, *later) = Graphs(), torch.randn(3, 2, *shape).to(dtype)
    with torch.inference_mode():
        graphs.run(step, None, *first)
        for inputs in later:
            assert all(map(torch.equal, graphs.run(step, None, *inputs), step(*inputs)))
    assert graphs.captures == 1


def calls_of_a_replay(folder):
    with open_backend(folder, "--fp32") as (backend, _):
        backend.sync_weights(0)
        backend.generator.info.codec.eos_ids = frozenset()
        with patch.object(Tape, "replay", autospec=True, side_effect=Tape.replay) as replay:
            backend.generate(make_groups(batches.prompts(), 3), replace(SAMPLING, max_new_tokens=3))
        calls, in_cpp = replay.call_args.args[0]._calls, cpu_kernels().library.replay
        runs = [call for call in calls if getattr(call, "func", None) is in_cpp]
        return max(call.args[1] for call in runs), len(backend.generator.model.decoder.layers)


def test_a_tape_replays_all_the_layers_in_one_call(tiny):
    if not cpu_kernels().library.has_wide_vectors():
        pytest.skip("this processor leaves the products to torch")
    longest_run, layers = on_ranks(1, calls_of_a_replay, tiny("llama"))
    assert layers > 1 and longest_run > 12 * layers


@given(st.integers(1, 5000))
def test_a_bucket_wastes_little(rows):
    assert rows <= bucket(rows) <= max(rows + 7, 1.25 * rows)
    assert len({bucket(size) for size in range(1, 257)}) == 19
