"""The ops that give a token the same bits in any batch."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from megatron_rl.ops import invariant_math
from megatron_rl.ops.cpu import linear as cpp
from megatron_rl.ops.invariant_linear import batch_invariant
from megatron_rl.ops.triton import invariant_linear as triton
from megatron_rl.runtime.ranks import sum_in_pairs
from tests.support import ops, triton_checks
from tests.support.triton_checks import DTYPES, assert_near

SIZES = st.tuples(st.integers(1, 150), st.integers(1, 3), st.integers(1, 140), st.integers(1, 150))


def check_product(kernels, randn, dtype, sizes, is_transposed):
    tokens, heads, inputs, outputs = sizes
    x, weight = randn(dtype, (tokens, heads, inputs + 3), (heads, outputs, inputs))
    x, weight = x[..., 3:], weight.mT.contiguous().mT if is_transposed else weight
    out = kernels.by_head(x, weight, torch.float32)
    assert_near(out, torch.einsum("thi,hoi->tho", x.double(), weight.double()), torch.float32)
    for rows in (slice(tokens - 1, None), slice(tokens // 3, None)):
        assert torch.equal(kernels.by_head(x[rows], weight, torch.float32), out[rows])


@settings(max_examples=20)
@given(SIZES, st.booleans())
@example((300, 1, 700, 40), False)
@pytest.mark.usefixtures("two_threads", "each_instruction_set")
def test_the_cpus_product(sizes, is_transposed):
    check_product(cpp, ops.randn, torch.float32, sizes, is_transposed)


@pytest.mark.triton
@settings(max_examples=8)
@given(DTYPES, SIZES, st.booleans(), st.sampled_from([1, 4, 132]))
@example(torch.bfloat16, (600, 1, 70, 40), False, 999)  # More than one band of rows.
def test_the_gpus_product(dtype, sizes, is_transposed, programs):
    with patch.object(triton, "_PROGRAMS_AT_ONCE", programs):
        check_product(triton, triton_checks.randn, dtype, sizes, is_transposed)


@pytest.mark.triton
@pytest.mark.parametrize(("inputs", "is_transposed"), [(7, False), (128, True), (592, False)])
def test_every_tile_gives_the_same_bits(inputs, is_transposed):
    x, weight = triton_checks.randn(torch.bfloat16, (130, 1, inputs), (1, 80, inputs))
    weight, results = weight.mT.contiguous().mT if is_transposed else weight, []
    for tile in triton.tiles_of(torch.bfloat16):
        with patch.object(triton, "_tile_for", return_value=tile):
            results.append(triton.by_head(x, weight, torch.float32))
    assert_near(results[0][:, 0], x[:, 0].double() @ weight[0].double().t(), torch.float32)
    assert all(torch.equal(result, results[0]) for result in results[1:])


def depends_on_the_place(function, dtype=torch.float32):
    values = 4 * ops.randn(dtype, (1024,))[0]
    return not torch.equal(function(values), torch.cat(list(map(function, values.split(3)))))


@pytest.mark.parametrize("name", ["sigmoid", "silu", "softplus"])
def test_an_elements_bits_do_not_depend_on_its_place(name):
    ours, values = getattr(invariant_math, name), torch.linspace(-120, 120, 999)
    with batch_invariant():
        assert not depends_on_the_place(ours)
        expected = getattr(functional, name)(values.double()).float()
        torch.testing.assert_close(ours(values), expected, rtol=1e-6, atol=1e-30)


def test_the_functions_that_generation_takes_from_torch_do_not_either():
    assert not any(map(depends_on_the_place, [torch.cos, torch.sin, lambda x: x.abs().log()]))
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert depends_on_the_place(torch.sigmoid)


@given(st.integers(1, 9), st.integers(1, 70))
def test_a_sum_in_pairs(ranks, width):
    (parts,) = ops.randn(torch.float32, (ranks, width))
    total = sum_in_pairs(parts)
    torch.testing.assert_close(total, parts.sum(dim=0))
    assert torch.equal(sum_in_pairs(parts[:, -1:]), total[-1:])
