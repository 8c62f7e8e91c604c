"""The Triton kernel that decodes a gated delta layer, against its formula in float64."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu

from megatron_rl.ops.delta_states import NO_STATE, DeltaInputs, DeltaShape, LayerStates
from megatron_rl.ops.native import recorded_calls
from megatron_rl.ops.triton.gated_delta import advance
from tests.support.triton_checks import DEVICE, DTYPES, assert_near, randn

pytestmark = pytest.mark.triton

# A row in place, two from one prefix, a fresh one, and a padding row. State 0 holds NaN.
SOURCES, TARGETS = [1, 2, 2, NO_STATE, NO_STATE], [1, 3, 4, 5, 0]
SMALL = DeltaShape(1, 2, 8, 12, 4)


def make_inputs(shape, dtype, rows):
    mixed, taps = randn(dtype, (rows, shape.channels), (shape.channels, shape.conv_width))
    decay, strength = randn(torch.float32, *[(rows, shape.value_heads)] * 2)
    return DeltaInputs(mixed, -decay.abs(), strength.sigmoid(), taps, shape)


def make_states(shape, dtype):
    (matrices,) = randn(torch.float32, (6, shape.value_heads, shape.key_dim, shape.value_dim))
    (tails,) = randn(dtype, (6, shape.conv_width - 1, shape.channels))
    matrices[[0, 3, 4, 5]], tails[[0, 3, 4, 5]] = torch.nan, torch.nan
    addresses = torch.tensor([matrices.data_ptr(), tails.data_ptr()], device=DEVICE)
    return LayerStates(matrices, tails, addresses)


def run(inputs, states, sources, targets, bounds=None):
    columns = (sources, targets, bounds or range(len(sources) + 1))
    numbers = (torch.tensor(n, dtype=torch.int32, device=DEVICE) for n in columns)
    return advance(inputs, states, *numbers)


def plain_step(inputs, states, row, source):
    """Returns the row's result, matrices and tail."""
    shape, matrices, tail = inputs.shape, states.matrices[source].double(), states.tails[source]
    if source == NO_STATE:
        matrices, tail = torch.zeros_like(matrices), torch.zeros_like(tail)
    window = torch.cat([tail, inputs.mixed[row, None]])
    convolved = silu((window.double() * inputs.taps.double().T).sum(0)).view(shape.key_heads, -1)
    values = convolved[:, 2 * shape.key_dim :].reshape(shape.value_heads, -1)
    results = []
    for head, (matrix, value) in enumerate(zip(matrices, values, strict=True)):
        pair = convolved[head * shape.key_heads // shape.value_heads, : 2 * shape.key_dim]
        query, key = (vector / (vector @ vector + 1e-6).sqrt() for vector in pair.chunk(2))
        matrix *= inputs.decay[row, head].double().exp()
        matrix += inputs.strength[row, head] * key.outer(value - key @ matrix)
        results.append(query @ matrix / shape.key_dim**0.5)
    return torch.stack(results), matrices, window[1:]


def check(shape, dtype, rows=5, given_sources=SOURCES):
    inputs, states = make_inputs(shape, dtype, rows), make_states(shape, dtype)
    before = make_states(shape, dtype)
    out = run(inputs, states, given_sources[:rows], TARGETS[:rows])
    assert out.dtype == dtype and len(out) == rows
    for row in range(rows):
        result, matrices, tail = plain_step(inputs, before, row, SOURCES[row])
        assert_near(out[row], result, dtype)
        assert_near(states.matrices[TARGETS[row]], matrices, torch.float32)
        assert torch.equal(states.tails[TARGETS[row]], tail)
    assert torch.equal(states.matrices[2], before.matrices[2])
    assert torch.equal(states.tails[2], before.tails[2])


@pytest.mark.parametrize(
    ("shape", "dtype", "rows"),
    [
        (DeltaShape(2, 4, 12, 20, 3), torch.float32, 5),
        (DeltaShape(1, 2, 128, 128, 4), torch.bfloat16, 1),
        (SMALL, torch.float32, 0),
    ],
)
def test_decode(shape, dtype, rows):
    check(shape, dtype, rows)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    DTYPES,
    st.sampled_from([(1, 1), (2, 2), (1, 3), (2, 4)]),
    *[st.sampled_from([1, 8, 24, 100])] * 2,
    st.integers(1, 5),
)
@example(torch.bfloat16, (2, 2), 256, 256, 4)
def test_decode_with_any_shape(dtype, heads, key_dim, value_dim, conv_width):
    check(DeltaShape(*heads, key_dim, value_dim, conv_width), dtype)


def test_the_check_notices_a_wrong_source():
    with pytest.raises(AssertionError):
        check(SMALL, torch.bfloat16, 1, given_sources=[2])


def test_a_rows_bits_do_not_depend_on_its_batch():
    inputs = make_inputs(SMALL, torch.float32, 2)
    together = run(inputs, make_states(SMALL, torch.float32), [1, 2], [1, 3])
    second = DeltaInputs(*(tensor[1:] for tensor in inputs[:3]), inputs.taps, SMALL)
    assert torch.equal(run(second, make_states(SMALL, torch.float32), [2], [3]), together[1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_runs_of_tokens_give_the_bits_of_single_steps(dtype):
    inputs, (whole, stepped) = (
        make_inputs(SMALL, dtype, 8),
        (make_states(SMALL, dtype) for _ in "ab"),
    )
    together = run(inputs, whole, [2, NO_STATE, 1], [3, 4, 1], [0, 5, 7, 8])
    moves = [(2, 3), *[(3, 3)] * 4, (NO_STATE, 4), (4, 4), (1, 1)]
    for token, (source, target) in enumerate(moves):
        own = slice(token, token + 1)
        assert torch.equal(run(inputs.of_tokens(own), stepped, [source], [target]), together[own])
    assert torch.equal(whole.matrices[1:5], stepped.matrices[1:5])
    assert torch.equal(whole.tails[1:5], stepped.tails[1:5])


def test_recorded_launches_follow_states_that_moved():
    inputs, calls = make_inputs(SMALL, torch.float32, 1), []
    states, moved = make_states(SMALL, torch.float32), make_states(SMALL, torch.float32)
    token = recorded_calls.set(calls)
    out = run(inputs, states, [1], [1])
    recorded_calls.reset(token)
    expected = out.clone()
    states.addresses.copy_(moved.addresses)
    out.zero_()
    for call in calls:
        call()
    assert torch.equal(out, expected) and torch.equal(moved.matrices[1], states.matrices[1])
