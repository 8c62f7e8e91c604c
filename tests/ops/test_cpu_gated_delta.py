"""The C++ kernel that decodes a gated delta layer, against a plain loop in float64."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu

from megatron_rl.ops.delta_states import NO_STATE, DeltaInputs, DeltaShape, LayerStates
from megatron_rl.ops.gated_delta import decode
from tests.support.ops import DTYPES, randn

pytestmark = pytest.mark.usefixtures("two_threads", "each_instruction_set")

# A new row, one that goes on, two that share a prefix, and two of padding. State 6 is idle.
SOURCES = torch.tensor([NO_STATE, 2, 5, 5, NO_STATE, NO_STATE], dtype=torch.int32)
TARGETS = torch.tensor([1, 2, 4, 3, 0, 0], dtype=torch.int32)
REAL_ROWS = 4


@st.composite
def shapes(draw):
    key_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    dims = [draw(st.sampled_from([8, 13, 24, 64])) for _ in range(2)]
    return DeltaShape(key_heads, key_heads * group, *dims, draw(st.sampled_from([4, 1, 2, 5])))


def made_up(dtype, shape):
    gates, matrix = (len(SOURCES), shape.value_heads), (shape.key_dim, shape.value_dim)
    mixed, taps, tails = randn(
        dtype,
        (len(SOURCES), shape.channels),
        (shape.channels, shape.conv_width),
        (7, shape.conv_width - 1, shape.channels),
    )
    decay, strength, matrices = randn(torch.float32, gates, gates, (7, shape.value_heads, *matrix))
    matrices[:2], tails[:2] = torch.nan, torch.nan  # A row without a state reads none.
    states = LayerStates(matrices, tails, torch.tensor([matrices.data_ptr(), tails.data_ptr()]))
    return DeltaInputs(mixed, -(2 * decay).exp(), strength.sigmoid(), taps, shape), states


def plain_row(inputs, states, row):
    """Returns the row's result, matrices and tail."""
    shape, source = inputs.shape, SOURCES[row]
    matrices, tail = states.matrices[source].double(), states.tails[source].double()
    if source == NO_STATE:
        matrices, tail = torch.zeros_like(matrices), torch.zeros_like(tail)
    recent = torch.cat([tail, inputs.mixed[row, None].double()])
    convolved = silu((recent * inputs.taps.t()).sum(dim=0)).view(shape.key_heads, -1)
    group, results = shape.value_heads // shape.key_heads, []
    for head, matrix in enumerate(matrices):
        widths = [shape.key_dim] * 2 + [shape.value_dim] * group
        query, key, *values = convolved[head // group].split(widths)
        query, key = (vector / (vector @ vector + 1e-6).sqrt() for vector in (query, key))
        matrix *= inputs.decay[row, head].double().exp()
        matrix += inputs.strength[row, head] * key.outer(values[head % group] - key @ matrix)
        results.append(query @ matrix / shape.key_dim**0.5)
    return torch.stack(results), matrices, recent[1:]


@settings(max_examples=12)
@given(DTYPES, shapes())
@example(torch.bfloat16, DeltaShape(2, 4, 128, 128, 4))
@example(torch.float32, DeltaShape(1, 1, 256, 256, 4))
def test_a_step(dtype, shape):
    (inputs, states), (_, before) = made_up(dtype, shape), made_up(dtype, shape)
    out = decode(inputs, states, SOURCES, TARGETS)
    assert out.dtype == dtype and out.isfinite().all()
    for row, target in enumerate(TARGETS[:REAL_ROWS]):
        result, matrices, tail = plain_row(inputs, before, row)
        rounding = torch.finfo(dtype).eps
        torch.testing.assert_close(out[row].double(), result, rtol=rounding, atol=3e-6)
        torch.testing.assert_close(states.matrices[target].double(), matrices, rtol=0, atol=1e-5)
        assert torch.equal(states.tails[target].double(), tail)
    assert torch.equal(states.matrices[5:], before.matrices[5:])
    assert torch.equal(states.tails[5:], before.tails[5:])


@settings(max_examples=6)
@given(DTYPES, shapes(), st.integers(0, REAL_ROWS - 1))
def test_a_rows_bits_do_not_depend_on_its_batch(dtype, shape, row):
    (inputs, states), (_, alone) = made_up(dtype, shape), made_up(dtype, shape)
    out, part = decode(inputs, states, SOURCES, TARGETS), slice(row, row + 1)
    single = DeltaInputs(*(tensor[part] for tensor in inputs[:3]), inputs.taps, shape)
    assert torch.equal(decode(single, alone, SOURCES[part], TARGETS[part]), out[part])
    assert torch.equal(alone.matrices[TARGETS[row]], states.matrices[TARGETS[row]])
