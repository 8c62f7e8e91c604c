"""Each kernel against plain torch in float64."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.profiler import profile

from megatron_rl.engine.graphs import Graphs
from megatron_rl.ops import log_probs, paged_attention, rowwise
from megatron_rl.ops.cpu import attention as cpu_paged_attention
from megatron_rl.ops.cpu import linear as cpu_linear
from megatron_rl.ops.linear import frozen_linear, frozen_low_rank
from megatron_rl.ops.native import cpu_kernels
from megatron_rl.ops.pages import LayerPages
from megatron_rl.ops.sampling import (
    gumbel_draw,
    gumbel_draw_reference,
    sampling_floor,
    sampling_floor_reference,
)
from megatron_rl.ops.segment_attention import (
    Segment,
    segment_attention,
    segment_attention_reference,
)
from megatron_rl.ops.varlen_attention import Runs, flash_attention
from tests.support.examples import SEEDED
from tests.support.noise import noise_keys
from tests.support.ops import (
    DTYPES,
    SCALE,
    check_with_gradients,
    plain_glu,
    randn,
    segment_lists,
    spans_of,
    visible_places,
)
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.usefixtures("two_threads", "each_instruction_set")


def test_the_kernels_are_built():
    """Otherwise everything below would test the references against themselves."""
    assert cpu_kernels().problem == ""


@contextmanager
def rowwise_kernels(are_used):
    with pytest.MonkeyPatch.context() as patch:
        if not are_used:
            patch.setattr(rowwise, "kernels_for", lambda op, tensor: None)
        yield


@given(DTYPES, st.integers(1, 150), st.integers(2, 70), st.sampled_from([0, 1]), st.booleans())
def test_rms_norm(dtype, rows, width, offset, kernels):
    def normed(x, weight):
        with rowwise_kernels(kernels):
            return rowwise.rms_norm(x, weight, 1e-2, offset)

    check_with_gradients(
        normed,
        lambda x, weight: (
            x * (x.square().mean(-1, keepdim=True) + 1e-2).rsqrt() * (offset + weight)
        ),
        randn(dtype, (rows, 2, width), (width,)),
    )


@pytest.mark.parametrize("kernels", [True, False])
def test_the_norms_offset_is_added_in_fp32(kernels):
    """In bf16, one plus this weight would be one."""
    (x,), weight = randn(torch.bfloat16, (40, 64)), torch.full((64,), 0.003).bfloat16()
    expected = functional.rms_norm(x.double(), (64,), 1 + weight.double(), 1e-6).bfloat16()
    with rowwise_kernels(kernels), torch.no_grad():
        assert (rowwise.rms_norm(x, weight, 1e-6, 1.0) != expected).sum() < 5


@pytest.mark.parametrize("gelu", [False, True])
@given(DTYPES, st.integers(1, 150), st.integers(1, 70), st.sampled_from([1, 100]))
def test_swiglu(gelu, dtype, rows, width, size):
    (x,) = randn(dtype, (rows, 1, 2 * width))
    check_with_gradients(
        lambda x: rowwise.swiglu(x, gelu), lambda x: plain_glu(x, gelu), [x * size]
    )


@given(
    DTYPES,
    st.integers(1, 80),
    st.integers(1, 3),
    st.integers(1, 20),
    st.integers(0, 2),
    st.booleans(),
)
def test_rotate(dtype, tokens, heads, half, unturned, kernels):
    (angles,) = randn(torch.float32, (tokens, half))

    def plain(x):
        first, second, rest, _ = x.split([half, half, unturned, 3], dim=-1)
        turned = torch.complex(first, second) * (1j * angles).exp()[:, None]
        return torch.cat([turned.real, turned.imag, rest], dim=-1)

    with rowwise_kernels(kernels):
        check_with_gradients(
            lambda x: rowwise.rotate(x[..., :-3], angles.cos(), angles.sin()),
            plain,
            randn(dtype, (tokens, heads, 2 * half + unturned + 3)),
        )


def dense_attention(query, key, value, segments):
    visible, _ = visible_places(segments)
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * SCALE
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


HEADS = st.sampled_from([(1, 1, 16), (6, 2, 64), (5, 1, 80), (2, 2, 128), (4, 2, 8), (8, 1, 256)])


@pytest.mark.parametrize("attention", [segment_attention, segment_attention_reference])
@settings(max_examples=30)
@given(DTYPES, segment_lists(), HEADS)
def test_segment_attention(attention, dtype, segments, heads):
    tokens, (queries, kv, dim) = sum(segment.length for segment in segments), heads
    check_with_gradients(
        lambda *tensors: attention(*tensors, segments, SCALE),
        lambda *tensors: dense_attention(*tensors, segments),
        randn(dtype, (tokens, queries, dim), (tokens, kv, dim), (tokens, kv, dim)),
    )


def test_torchs_attention_holds_a_shared_prompt_once():
    """Memory is then linear in the tokens, however large the group."""
    segments = [Segment(500), *[Segment(1, 0)] * 40]
    qkv = [t.requires_grad_() for t in randn(torch.float32, *[(540, 2, 16)] * 3)]
    with profile(profile_memory=True) as seen:
        out = segment_attention_reference(*qkv, segments, SCALE)
    kept = sum(event.self_cpu_memory_usage for event in seen.events())
    assert out.requires_grad and 0 < kept < 20 * qkv[1].nbytes  # Copies would take 74 times.


def pages_of(attention, kv_heads, dim, dtype):
    keys, values = attention.allocate(9, kv_heads, dim, dtype, torch.device("cpu"))
    if attention is cpu_paged_attention:  # It must never use an empty place.
        keys.fill_(torch.nan), values.fill_(torch.nan)
    return LayerPages(keys, values, torch.tensor([keys.data_ptr(), values.data_ptr()]))


def test_gathering_a_few_rows_at_a_time_changes_nothing(monkeypatch):
    new = randn(torch.float32, (3, 4, 8), (3, 2, 8), (3, 2, 8))
    pages = LayerPages(*randn(torch.float32, (10, 16, 2, 8), (10, 16, 2, 8)), None)
    spans = spans_of([[1, 2], [3, 99], [4, 5]], (0, 9, 3, 1), (1, 0, 15, 1), (2, 0, 20, 1))
    whole = paged_attention.decode(*new, pages, spans, SCALE)
    monkeypatch.setattr(paged_attention, "GATHER_BYTES", 9000)
    torch.testing.assert_close(paged_attention.decode(*new, pages, spans, SCALE), whole)


def test_the_gpus_kernel_takes_our_arguments():
    runs = Runs.of([5, 2], [np.arange(5), np.arange(7)], torch.device("meta"))
    query, key = (torch.empty(n, h, 64, device="meta").bfloat16() for n, h in ((7, 6), (12, 2)))
    assert flash_attention(query, key, key, runs, SCALE).shape == query.shape


def check_the_gpus_kernel():
    @SEEDED
    @given(segment_lists(), HEADS)
    def check(segments, heads):
        tokens, (queries, kv, dim) = sum(segment.length for segment in segments), heads
        check_with_gradients(
            lambda *tensors: segment_attention(*(t.cuda() for t in tensors), segments, SCALE).cpu(),
            lambda *tensors: dense_attention(*tensors, segments),
            randn(torch.bfloat16, (tokens, queries, dim), (tokens, kv, dim), (tokens, kv, dim)),
        )

    check()


@pytest.mark.gpu
@pytest.mark.slow
def test_the_gpus_kernel():
    on_ranks(1, check_the_gpus_kernel, device="cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@given(st.integers(0, 140), st.sampled_from([2, 7, 48, 576, 1100]), st.sampled_from([8, 20, 72]))
def test_frozen_linear(dtype, rows, width, outputs):
    if frozen_linear(torch.empty(1, 1, dtype=dtype)) is None:
        pytest.skip("this processor leaves these products to torch")
    x, weight = randn(dtype, (1, rows, width), (outputs, width))
    multiply = frozen_linear(weight)
    multiply.prepare(weight)
    expected = x.transpose(0, 1).double() @ weight.double().t()
    torch.testing.assert_close(
        multiply(x.transpose(0, 1)).double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-3
    )


@settings(max_examples=40)
@given(st.integers(1, 400), st.integers(1, 2500), st.integers(1, 200), st.integers(1, 5))
def test_a_packed_weight_gives_the_same_bits_in_any_batch(rows, depth, outputs, threads):
    x, weight = randn(torch.float32, (rows, depth), (outputs, depth))
    if (multiply := frozen_linear(weight)) is None:
        return  # The portable code leaves these products to torch.
    expected = cpu_linear.product(x, weight.t())
    with mock.patch.object(torch, "get_num_threads", return_value=threads):
        multiply.prepare(weight)
        assert torch.equal(multiply(x), expected)
        assert torch.equal(multiply(x[rows // 3 :]), expected[rows // 3 :])


@settings(max_examples=40)
@given(st.integers(1, 400), st.integers(1, 1300), st.integers(1, 25), st.integers(1, 5))
def test_our_bf16_product_gives_the_same_bits_in_any_batch(rows, pairs, tiles, threads):
    if not cpu_kernels().library.has_thin_linear():
        pytest.skip("this processor leaves these products to oneDNN")
    x, weight = randn(torch.bfloat16, (rows, 2 * pairs), (8 * tiles, 2 * pairs))
    multiply = frozen_linear(weight)
    multiply.prepare(weight)
    with mock.patch.object(torch, "get_num_threads", return_value=1):
        alone = torch.cat([multiply(row) for row in x.split(1)])
    with mock.patch.object(torch, "get_num_threads", return_value=threads):
        assert torch.equal(multiply(x), alone)
    expected = x.double() @ weight.double().t()
    torch.testing.assert_close(alone.double(), expected, rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("shape", [(306, 576, 960), (200, 1536, 576), (130, 4864, 896)])
def test_our_bf16_product_gives_the_trainers_bits(shape):
    if not cpu_kernels().library.has_thin_linear():
        pytest.skip("this processor leaves these products to oneDNN")
    x, weight = randn(torch.bfloat16, shape[:2], shape[:0:-1])
    multiply = frozen_linear(weight)
    multiply.prepare(weight)
    assert torch.equal(multiply(x), x @ weight.t())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_recorded_product_follows_new_weights(dtype):
    x, weight = randn(dtype, (5, 48), (72, 48))
    if (multiply := frozen_linear(weight)) is None:
        pytest.skip("this processor leaves these products to torch")
    graphs, taken = Graphs(), []
    for _ in range(3):
        multiply.prepare(weight)
        with torch.inference_mode():
            (out,) = graphs.run(lambda rows: (multiply(rows),), None, x)
        torch.testing.assert_close(out, x @ weight.t(), rtol=0.01, atol=0.01)
        taken.append(multiply._packed)  # The next copy must then lie elsewhere.
        multiply.release()
        weight += 1
    assert graphs.captures == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@given(st.integers(0, 60), st.integers(1, 200), st.integers(1, 70), st.integers(1, 600))
def test_frozen_low_rank(dtype, rows, inputs, rank, outputs):
    shapes = (rows, 1, inputs), (rank, inputs), (outputs, rank), (rows, 1, outputs)
    x, down, up, out = randn(dtype, *shapes)
    # With whole numbers, the first product is exact before it is rounded.
    x, down = (4 * x).round(), (4 * down).round()
    expected = out.double() + (x.double() @ down.double().t()).to(dtype).double() @ up.double().t()
    add = frozen_low_rank(down, up)
    add.prepare(down, up)
    add(out, x)
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(dtype).eps, atol=5e-3)


@given(st.integers(0, 330), st.integers(0, 600), st.integers(0, 140), st.booleans(), st.booleans())
def test_product(rows, depth, columns, turns_a, turns_b):
    a, b = randn(torch.float32, (rows, depth), (depth, columns))
    a, b = (t.t().contiguous().t() if turns else t for t, turns in ((a, turns_a), (b, turns_b)))
    out = cpu_linear.product(a, b)
    torch.testing.assert_close(out.double(), a.double() @ b.double(), rtol=0, atol=3e-4)
    assert torch.equal(out[rows // 2 :], cpu_linear.product(a[rows // 2 :], b))


@given(
    st.integers(1, 700),
    st.sampled_from([0.3, 1, 4]),
    st.sampled_from([-1, 1, 20]),
    st.sampled_from([0.01, 0.5, 0.9, 0.999]),
)
def test_sampling_floor(width, temperature, top_k, top_p):
    (logits,) = randn(torch.float32, (5, width))
    logits = functional.pad(3 * logits, (0, 3), value=-torch.inf)
    ranks = (logits[:, None] > logits[:, :, None]).sum(dim=2)
    kept = logits.masked_fill(ranks >= top_k, -torch.inf) if top_k > 0 else logits
    probabilities = (kept.double() / temperature).softmax(dim=1)
    for find in (sampling_floor, sampling_floor_reference):
        floors = find(logits, temperature, top_k, top_p)[:, None]
        assert ((probabilities * (logits >= floors)).sum(dim=1) > top_p - 1e-5).all()
        assert ((probabilities * (logits > floors)).sum(dim=1) < top_p + 1e-5).all()


@given(DTYPES, st.integers(2, 50), st.integers(2, 36), HEADS, st.floats(0, 1), st.booleans())
def test_attention_over_pages_gives_the_trainers_bits(dtype, shared, own, heads, cut, in_torch):
    """Prefill has two batches, of which the second ends the prefix and goes on past it."""
    tokens, (queries, kv, dim) = shared + own, heads
    attention = paged_attention if in_torch or dim % 16 else cpu_paged_attention
    qkv = randn(dtype, (tokens, queries, dim), (tokens, kv, dim), (tokens, kv, dim))
    pages, prefix = pages_of(attention, kv, dim, dtype), [7, 2, 5, 3][: -(-shared // 16)]
    table = [[*prefix, 8, 1, 4, 99]]
    early, given = (1 + int(cut * (length - 2)) for length in (shared, own))

    def attend(function, start, *rows):
        new = (t[start : start + sum(row[3] for row in rows)] for t in qkv)
        return function(*new, pages, spans_of(table, *rows), SCALE)

    outputs = [
        attend(attention.prefill, 0, (0, 0, 0, early)),
        attend(attention.prefill, early, (0, 0, early, shared - early), (0, shared, 0, given)),
        *(attend(attention.decode, shared + n, (0, shared, n, 1)) for n in range(given, own)),
    ]
    trained = segment_attention(*qkv, [Segment(shared), Segment(own, 0)], SCALE)
    tolerance = {"atol": 2e-2 if dtype.itemsize == 2 else 1e-5, "rtol": 0.02}
    exact = {"atol": 0, "rtol": 0} if attention is cpu_paged_attention else {}
    torch.testing.assert_close(torch.cat(outputs), trained, **tolerance | exact)


@pytest.mark.parametrize("kernels", [True, False])
@given(DTYPES, st.integers(0, 70), st.sampled_from([1, 61, 2048, 4100]), st.floats(0.5, 2))
def test_log_probs_and_entropy(kernels, dtype, rows, vocabulary, temperature):
    targets, shard = torch.arange(rows) * 977 % vocabulary, log_probs.VocabShard(0, vocabulary)

    def plain(hidden, weight):
        whole = (hidden @ weight[:vocabulary].t() / temperature).log_softmax(dim=1)
        return torch.stack([whole[torch.arange(rows), targets], -(whole.exp() * whole).sum(dim=1)])

    hidden, weight = randn(dtype, (rows, 12), (vocabulary + 5, 12))
    with pytest.MonkeyPatch.context() as patch:
        if not kernels:
            patch.setattr(log_probs, "kernels_for", lambda op, tensor: None)
        check_with_gradients(
            lambda *tensors: torch.stack(
                log_probs.log_probs_and_entropy(*tensors, targets, shard, temperature)
            ),
            plain,
            [hidden / 2, weight],
        )


@given(DTYPES, st.integers(0, 20), st.sampled_from([61, 4100]))
def test_an_adapter_on_the_output_layer_is_in_the_logits(dtype, rows, vocabulary):
    targets, shard = torch.arange(rows) * 977 % vocabulary, log_probs.VocabShard(0, vocabulary)
    shapes = (rows, 12), (vocabulary + 5, 12), (rows, 3), (vocabulary + 5, 3)

    def ours(hidden, weight, low, up):
        return log_probs.log_probs_and_entropy(hidden, weight, targets, shard, 1.0, low, up)[0]

    def plain(hidden, weight, low, up):
        logits = (hidden @ weight.t() + low @ up.t())[:, :vocabulary]
        return logits.log_softmax(dim=1)[torch.arange(rows), targets]

    check_with_gradients(ours, plain, [tensor / 2 for tensor in randn(dtype, *shapes)])


def test_logits_that_are_kept_and_those_computed_again_give_the_same_gradient(monkeypatch):
    leaves = [t.requires_grad_() for t in randn(torch.float32, (9, 8), (5000, 8))]
    shard, gradients = log_probs.VocabShard(0, 5000), []
    for budget in (0, 9 * 2048 * 4, 2**30):
        monkeypatch.setattr(log_probs, "KEPT_BYTES", budget)
        loss = sum(log_probs.log_probs_and_entropy(*leaves, torch.arange(9), shard, 0.7)).sum()
        gradients += [torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)]
    assert all(all(map(torch.equal, found, gradients[0])) for found in gradients)


def test_the_logits_of_a_batch_never_exist_at_once(monkeypatch):
    monkeypatch.setattr(log_probs, "KEPT_BYTES", 2**23)
    rows, vocabulary = 512, 32768
    hidden, weight = (t.requires_grad_() for t in randn(torch.float32, (rows, 8), (vocabulary, 8)))
    with torch.profiler.profile(profile_memory=True) as profile:
        scores = log_probs.log_probs_and_entropy(
            hidden, weight, torch.arange(rows), log_probs.VocabShard(0, vocabulary), 1.0
        )
        assert sum(block.nbytes for block in scores[0].grad_fn.kept.values()) == 2**23
        scores[0].sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= rows * vocabulary * 4 / 8


@given(DTYPES, st.integers(1, 700), st.sampled_from([0, 0.05, 0.6, 1, 5]), st.floats(-9, 1))
def test_gumbel_draw(dtype, width, temperature, cutoff):
    (logits,) = randn(dtype, (20, width + 3))
    keys, cutoffs = noise_keys(width, range(20), range(20)), torch.full((20,), cutoff)
    arguments = (3 * logits[:, :width], keys, cutoffs, 1000, temperature)
    actual, expected = gumbel_draw(*arguments), gumbel_draw_reference(*arguments)
    has_candidate = expected[:, 0].isfinite()
    assert torch.equal(actual[:, 0].isfinite(), has_candidate)
    torch.testing.assert_close(actual[has_candidate], expected[has_candidate])
    torch.testing.assert_close(actual[:, 3], expected[:, 3])
