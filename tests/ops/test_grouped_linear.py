"""The grouped product and the permutation around it, against plain loops in float64."""

from itertools import accumulate
from unittest.mock import patch

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatron_rl.ops import selector
from megatron_rl.ops.grouped_linear import grouped_linear
from megatron_rl.ops.permute import permute, sort_by_group, unpermute
from megatron_rl.ops.selector import Implementation
from tests.support.triton_checks import DEVICE, DTYPES, assert_near, randn

COUNTS = st.lists(st.sampled_from([0, 0, 1, 3, 17, 64, 65]), min_size=1, max_size=5)
WIDTHS = st.sampled_from([1, 3, 16, 40, 72])


@pytest.fixture(
    scope="module",
    autouse=True,
    params=[
        Implementation.REFERENCE,
        pytest.param(Implementation.TRITON, marks=pytest.mark.triton),
    ],
)
def each_implementation(request):
    with patch.object(selector, "best_implementation", lambda device: (request.param, "")):
        yield


def bounds_of(counts):
    return torch.tensor([0, *accumulate(counts)], device=DEVICE)


def unaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def plain(x, weights, counts, d_out):
    """Returns the product, and the gradients of `x` and of each weight."""
    x, *weights = leaves = [own.detach().double().requires_grad_() for own in (x, *weights)]
    out = torch.cat([rows @ w.t() for rows, w in zip(x.split(counts), weights, strict=True)])
    return out.detach(), *torch.autograd.grad(out, leaves, d_out.double())


@settings(max_examples=15)
@given(DTYPES, COUNTS, WIDTHS, WIDTHS, st.booleans())
@example(torch.bfloat16, [129, 0, 2], 136, 130, False)  # Several tiles in every direction.
@example(torch.float32, [0, 0], 16, 3, False)
def test_the_product_and_its_gradients(dtype, counts, inputs, outputs, is_unaligned):
    shapes = (sum(counts), inputs), (sum(counts), outputs), *[(outputs, inputs)] * len(counts)
    x, d_out, *weights = randn(dtype, *shapes)
    weights = list(map(unaligned, weights)) if is_unaligned else weights
    leaves = [own.requires_grad_() for own in (x, *weights)]
    out = grouped_linear(x, weights, bounds_of(counts))
    found = out, *torch.autograd.grad(out, leaves, d_out)
    for own, expected in zip(found, plain(x, weights, counts, d_out), strict=True):
        assert_near(own, expected, dtype)


@pytest.mark.parametrize("total", [torch.float32, torch.bfloat16])
def test_gradients_add_up_in_main_grad_wherever_that_lies(total):
    counts = [5, 0, 20]
    x, d_out, *weights = randn(torch.bfloat16, (25, 24), (25, 7), *[(7, 24)] * 3)
    for weight in weights:
        weight.requires_grad_().main_grad = torch.ones_like(weight, dtype=total)
    for _ in range(2):
        grouped_linear(x, weights, bounds_of(counts)).backward(d_out)
        for weight in weights:
            assert weight.grad_added_to_main_grad and weight.grad is not None
            weight.grad, weight.main_grad = None, unaligned(weight.main_grad)
            weight.data = weight.data.clone()
    for weight, gradient in zip(weights, plain(x, weights, counts, d_out)[2:], strict=True):
        assert_near(weight.main_grad, 1 + 2 * gradient, torch.bfloat16)


def test_a_column_of_ones_selects_biases():
    *biases, d_out = randn(torch.float32, (9,), (9,), (5, 9))
    biases = [bias.requires_grad_() for bias in biases]
    out = grouped_linear(d_out.new_ones(5, 1), biases, bounds_of([2, 3]))
    assert torch.equal(out, torch.stack([biases[group] for group in (0, 0, 1, 1, 1)]))
    out.backward(d_out)
    assert_near(biases[1].grad, d_out[2:].sum(0), torch.float32)


def test_weights_that_the_kernels_would_misread_are_refused():
    x, weight = randn(torch.float32, (2, 4), (3, 4))
    for other in (weight[:2], weight.bfloat16(), weight.t().contiguous().t()):
        with pytest.raises(ValueError, match="Group 1 needs a contiguous"):
            grouped_linear(x, [weight, other], bounds_of([1, 1]))
    with pytest.raises(ValueError, match="do not take 3 inputs"):
        grouped_linear(x[:, :3], [weight], bounds_of([2]))
    with pytest.raises(ValueError, match="one more bound"):
        grouped_linear(x, [weight], bounds_of([1, 1]))


@settings(max_examples=15)
@given(DTYPES, st.sampled_from([0, 1, 40]), st.integers(1, 4), st.integers(1, 9), WIDTHS)
@example(torch.bfloat16, 3, 2, 4, 1030)
def test_tokens_are_sorted_by_group_and_summed_back(dtype, tokens, copies, count, width):
    x, rows = randn(dtype, (tokens, width), (tokens * copies, width))
    groups = torch.randint(count, (tokens, copies), generator=torch.Generator().manual_seed(0))
    pairs = sorted((group, token) for token, own in enumerate(groups.tolist()) for group in own)
    sources = torch.tensor([token for _, token in pairs], dtype=torch.int64, device=DEVICE)
    sums = torch.zeros_like(x).double().index_add(0, sources, rows.double())

    permutation, bounds = sort_by_group(groups.to(DEVICE), count)
    assert bounds.diff().tolist() == groups.flatten().bincount(minlength=count).tolist()
    spread = permute(x.requires_grad_(), permutation)
    summed = unpermute(rows.requires_grad_(), permutation)
    assert torch.equal(spread, x[sources])
    assert_near(summed, sums, dtype)
    assert torch.equal(torch.autograd.grad(spread, x, rows)[0], summed)
    assert torch.equal(torch.autograd.grad(summed, rows, x)[0], spread)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([256, 1, 1, 1, 1], 260),  # In bf16, 256 + 1 is 256.
        ([2**30, 1, -(2**30), 1], 1),  # In fp32, only this order loses just the first 1.
    ],
)
def test_a_tokens_parts_are_summed_in_fp32_and_in_order(parts, expected):
    rows = torch.tensor(parts, dtype=torch.bfloat16, device=DEVICE)[:, None]
    permutation, _ = sort_by_group(torch.arange(len(parts), device=DEVICE)[None], len(parts))
    token = rows.new_zeros(1, 1).requires_grad_()
    permute(token, permutation).backward(rows)
    assert unpermute(rows, permutation).item() == token.grad.item() == expected
