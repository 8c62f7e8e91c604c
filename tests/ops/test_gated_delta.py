"""The gated delta op against a plain loop over tokens in float64."""

import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_rl.errors import InputError
from megatron_rl.ops import chunked_delta, gated_delta
from megatron_rl.ops.delta_states import NO_STATE, DeltaInputs, DeltaShape, LayerStates, StateRun
from megatron_rl.ops.segment_attention import Segment
from tests.support.ranks import on_ranks

SHAPE = DeltaShape(key_heads=2, value_heads=4, key_dim=8, value_dim=12, conv_width=4)
# Prefixes longer than a chunk, shorter than the convolution and empty, each with continuations.
SEGMENTS = [
    *(Segment(70), Segment(1, 0), Segment(2), Segment(130, 0), Segment(64)),
    *(Segment(1, 2), Segment(9, 2), Segment(0), Segment(3, 7)),
]


def random_inputs(tokens, shape=SHAPE, dtype=torch.float32, decay=0.1, device="cpu"):
    torch.manual_seed(tokens)
    mixed, taps = torch.randn(tokens, shape.channels), torch.randn(shape.channels, shape.conv_width)
    rates, strength = torch.rand(2, tokens, shape.value_heads)
    tensors = mixed.to(dtype), -decay * rates**8, strength, (taps / 2).to(dtype)
    return DeltaInputs(*(tensor.to(device) for tensor in tensors), shape)


def random_states(count, shape=SHAPE):
    """State 0 is the padding rows' target, which may hold anything."""
    matrices, tails = gated_delta.allocate(count, shape, torch.float32, torch.device("cpu"))
    for tensor in (matrices, tails):
        tensor.normal_()[0] = torch.nan
    return LayerStates(matrices, tails, torch.tensor([matrices.data_ptr(), tails.data_ptr()]))


def token_loop(inputs, runs, known):
    """Returns the results, and leaves each run's (matrix, tail) in `known`."""
    shape, results = inputs.shape, []
    mixed, decay, strength, taps = (tensor.double() for tensor in inputs[:4])
    dim, group = shape.key_dim, shape.value_heads // shape.key_heads
    zeros = (
        mixed.new_zeros(shape.value_heads, dim, shape.value_dim),
        mixed.new_zeros(shape.conv_width - 1, shape.channels),
    )
    tokens = zip(mixed, decay, strength, strict=True)
    for count, source, target in runs:
        matrix, tail = zeros if source == NO_STATE else known[source]
        for _ in range(count):
            row, forget, beta = next(tokens)
            window = torch.cat([tail, row[None]])
            heads = torch.nn.functional.silu((window * taps.T).sum(0)).view(shape.key_heads, -1)
            q, k = (heads[:, i : i + dim].repeat_interleave(group, 0) for i in (0, dim))
            q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            v = heads[:, 2 * dim :].reshape(shape.value_heads, 1, -1)
            matrix, tail = forget.exp()[:, None, None] * matrix, window[1:]
            matrix = matrix + beta[:, None, None] * k[:, :, None] * (v - k[:, None] @ matrix)
            results.append((q[:, None] @ matrix)[:, 0] / dim**0.5)
        known[target] = matrix, tail
    return torch.stack(results)


def loop_over_segments(inputs, segments):
    runs = [(n, NO_STATE if p is None else p, place) for place, (n, p) in enumerate(segments)]
    return token_loop(inputs, runs, {})


def with_gradients(function, inputs, segments):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs[:4]]
    results = function(DeltaInputs(*leaves, inputs.shape), segments)
    weights = torch.randn(results.shape, generator=torch.Generator().manual_seed(0))
    return [results, *torch.autograd.grad((results * weights.to(results.device)).sum(), leaves)]


def worst_error(inputs, segments, reference_segments=None):
    """Over the results and all four gradients, relative to each one's largest value."""
    ours = with_gradients(gated_delta.over_segments, inputs, segments)
    theirs = with_gradients(loop_over_segments, inputs, reference_segments or segments)
    assert ours[0].dtype == inputs.mixed.dtype and all(t.isfinite().all() for t in ours)
    pairs = zip(ours, theirs, strict=True)
    return max(((a - b).abs().max() / (b.abs().max() + 1e-6)).item() for a, b in pairs)


def inputs_for(segments, **options):
    return random_inputs(sum(segment.length for segment in segments), **options)


def check_against_loop(call, inputs, states, runs):
    pairs = zip(states.matrices.double(), states.tails.double(), strict=True)
    known = dict(enumerate(pairs))
    expected = token_loop(inputs, runs, known)
    torch.testing.assert_close(call().double(), expected, atol=1e-5, rtol=1e-4)
    for place in range(1, len(known)):
        stored = states.matrices[place].double(), states.tails[place].double()
        torch.testing.assert_close(stored, known[place], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "decay", "bound"),
    [(torch.float32, 0.1, 1e-5), (torch.float32, 3000.0, 1e-5), (torch.bfloat16, 1.0, 2e-2)],
)
def test_segments_have_the_loops_values_and_gradients(dtype, decay, bound):
    assert worst_error(inputs_for(SEGMENTS, dtype=dtype, decay=decay), SEGMENTS) < bound


def test_the_check_sees_a_forgotten_prefix():
    segments = [Segment(5), Segment(9, 0)]
    assert worst_error(inputs_for(segments), [Segment(5), Segment(9)], segments) > 0.05


def test_equal_keys_at_full_strength_stay_accurate():
    """A repeated token makes the triangular system as far from the identity as it can be."""
    inputs = random_inputs(128)
    same = inputs._replace(mixed=inputs.mixed[:1].repeat(128, 1), strength=torch.ones(128, 4))
    results = gated_delta.over_segments(same, [Segment(128)]).double()
    torch.testing.assert_close(results, loop_over_segments(same, [Segment(128)]), atol=1e-5, rtol=0)


@settings(max_examples=25)
@given(
    st.lists(
        st.builds(
            StateRun,
            st.sampled_from([1, 0, 2, 5, 64, 65]),
            st.sampled_from([NO_STATE, 1, 2, 3]),
            st.integers(1, 3),
        ),
        max_size=5,
    ).filter(lambda runs: any(run.tokens for run in runs)),
    st.sampled_from([SHAPE, DeltaShape(3, 3, 10, 8, 2), DeltaShape(1, 3, 8, 8, 1)]),
)
def test_prefill_is_its_runs_one_after_another(runs, shape):
    inputs, states = random_inputs(sum(run.tokens for run in runs), shape), random_states(4, shape)
    check_against_loop(lambda: gated_delta.prefill(inputs, states, runs), inputs, states, runs)


@pytest.mark.parametrize("decode", [gated_delta.decode_reference, gated_delta.decode])
def test_decode_takes_fresh_own_shared_and_padding_rows(decode):
    moves = [(NO_STATE, 1), (2, 2), (5, 3), (5, 4), (NO_STATE, 0), (NO_STATE, 0)]
    inputs, states = random_inputs(len(moves), decay=2.0), random_states(6)
    sources, targets = torch.tensor(moves, dtype=torch.int32).T.contiguous()
    runs = [StateRun(1, *move) for move in moves]
    check_against_loop(lambda: decode(inputs, states, sources, targets), inputs, states, runs)


def test_training_can_follow_generation_with_the_same_lengths():
    segments = [Segment(11), Segment(7)]
    inputs = inputs_for(segments)
    with torch.inference_mode():
        gated_delta.over_segments(inputs, segments)
    assert worst_error(inputs, segments) < 1e-5


@pytest.mark.parametrize(
    ("source", "cause"),
    [("raise OSError('no libcuda')", "fails at import.*no libcuda"), ("", "0.3.2 is older than")],
)
def test_a_broken_fla_is_an_error(tmp_path, monkeypatch, source, cause):
    (tmp_path / "fla/ops").mkdir(parents=True)
    (tmp_path / "fla/__init__.py").write_text(f"__version__ = '0.3.2'\n{source}")
    (tmp_path / "fla/ops/gated_delta_rule.py").write_text("chunk_gated_delta_rule = None")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        monkeypatch.setitem(sys.modules, name, None)  # So that the end of the test restores it.
        del sys.modules[name]
    with pytest.raises(InputError, match=cause):
        chunked_delta.load_kernel.__wrapped__()


@pytest.mark.triton
@pytest.mark.parametrize(
    ("capability", "triton", "installed", "is_used"),
    [
        (9, "3.6.0", ["fla"], False),
        (9, "3.7.0+git1f2e3d", ["fla"], False),
        (9, "3.7.1+git1f2e3d", ["fla"], True),
        (9, "3.6.0", ["fla", "tilelang"], True),
        (8, "3.6.0", ["fla"], True),
    ],
)
def test_fla_is_passed_over_where_its_backward_would_raise(
    monkeypatch, capability, triton, installed, is_used
):
    monkeypatch.setattr("triton.__version__", triton)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    monkeypatch.setattr(chunked_delta, "best_implementation", lambda _: (None, ""))
    monkeypatch.setattr(chunked_delta, "find_spec", lambda name: name in installed or None)
    monkeypatch.setattr(chunked_delta, "load_kernel", lambda: None)
    problem = chunked_delta._problem_on_gpu.__wrapped__(torch.device("cuda", 0), torch.bfloat16)
    assert problem == "" if is_used else "Triton 3.7.1" in problem


def error_on_a_gpu(dtype):
    inputs = inputs_for(SEGMENTS, shape=DeltaShape(2, 4, 128, 128, 4), dtype=dtype, device="cuda")
    return float(worst_error(inputs, SEGMENTS))


@pytest.mark.gpu
@pytest.mark.slow
def test_the_rule_in_torch_on_a_gpu_with_real_head_sizes():
    assert on_ranks(1, error_on_a_gpu, torch.float32, device="cuda") < 1e-4


@pytest.mark.gpu
@pytest.mark.card
def test_flas_rule_on_a_gpu_with_real_head_sizes():
    if problem := chunked_delta.fla_problem(torch.device("cuda", 0), torch.bfloat16):
        pytest.skip(problem)
    assert error_on_a_gpu(torch.bfloat16) < 4e-2
