"""Each kernel against plain torch in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.profiler import profile

from megatron_rl.engine.batches import DecodeBatch, PrefillBatch
from megatron_rl.engine.cache import CacheShape, KVCache, pages_for
from megatron_rl.engine.sampler import noise_keys
from megatron_rl.engine.sequences import Prefix, Request, Rollout
from megatron_rl.ops import log_probs, logit_blocks, paged_attention, rowwise
from megatron_rl.ops.frozen_linear import frozen_linear
from megatron_rl.ops.gumbel_draw import gumbel_draw, gumbel_draw_reference
from megatron_rl.ops.native import cpu_kernels
from megatron_rl.ops.nucleus_floor import nucleus_floor, nucleus_floor_reference
from megatron_rl.ops.segment_attention import (
    Segment,
    segment_attention,
    segment_attention_reference,
)
from megatron_rl.ops.varlen_attention import Runs, flash_attention

pytestmark = pytest.mark.usefixtures("two_threads")

DTYPES = st.sampled_from([torch.float32, torch.bfloat16])


def randn(dtype, *shapes):
    generator = torch.Generator().manual_seed(len(shapes) + sum(shapes[0]))
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def check_with_gradients(function, plain, inputs):
    """Gradients are those of a random mixture of the outputs."""
    results = []
    for run, values in ((function, inputs), (plain, [tensor.double() for tensor in inputs])):
        leaves = [tensor.detach().requires_grad_() for tensor in values]
        out = run(*leaves)
        (mixture,) = randn(torch.bfloat16, out.shape)
        results.append([out, *torch.autograd.grad(out, leaves, mixture.to(out.dtype))])
    tolerance = 2e-5 if inputs[0].dtype == torch.float32 else 3e-2
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= tolerance * (expected.norm() + 1)


def test_the_kernels_are_built():
    """Otherwise everything below would test the references against themselves."""
    assert cpu_kernels().problem == ""


@given(DTYPES, st.integers(1, 150), st.integers(2, 70))
def test_rms_norm(dtype, rows, width):
    check_with_gradients(
        lambda x, weight: rowwise.rms_norm(x, weight, 1e-2),
        lambda x, weight: x * (x.square().mean(-1, keepdim=True) + 1e-2).rsqrt() * weight,
        randn(dtype, (rows, 2, width), (width,)),
    )


@given(DTYPES, st.integers(1, 150), st.integers(1, 70), st.sampled_from([1, 100]))
def test_swiglu(dtype, rows, width, size):
    (x,) = randn(dtype, (rows, 1, 2 * width))
    check_with_gradients(
        rowwise.swiglu, lambda x: functional.silu(x[..., :width]) * x[..., width:], [x * size]
    )


@given(DTYPES, st.integers(1, 80), st.integers(1, 3), st.integers(1, 20))
def test_rotate(dtype, tokens, heads, half):
    (angles,) = randn(torch.float32, (tokens, half))

    def plain(x):
        turned = torch.complex(x[..., :half], x[..., half:-3]) * (1j * angles).exp()[:, None]
        return torch.cat([turned.real, turned.imag], dim=-1)

    check_with_gradients(
        lambda x: rowwise.rotate(x[..., :-3], angles.cos(), angles.sin()),
        plain,
        randn(dtype, (tokens, heads, 2 * half + 3)),
    )


@st.composite
def segment_lists(draw):
    segments = []
    for _ in range(draw(st.integers(1, 3))):
        root = len(segments)
        segments.append(Segment(draw(st.integers(1, 70))))
        segments += [Segment(n, root) for n in draw(st.lists(st.integers(1, 40), max_size=3))]
    return segments


def dense_attention(query, key, value, segments):
    owner = torch.repeat_interleave(torch.tensor([segment.length for segment in segments]))
    prefix = torch.tensor([-1 if s.prefix is None else s.prefix for s in segments])[owner]
    visible = (owner[:, None] == owner).tril() | (prefix[:, None] == owner)
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


HEADS = st.sampled_from([(1, 1, 16), (6, 2, 64), (5, 1, 80), (2, 2, 128), (4, 2, 8)])


@pytest.mark.parametrize("attention", [segment_attention, segment_attention_reference])
@given(DTYPES, segment_lists(), HEADS)
def test_segment_attention(attention, dtype, segments, heads):
    tokens, (queries, kv, dim) = sum(segment.length for segment in segments), heads
    check_with_gradients(
        lambda *tensors: attention(*tensors, segments),
        lambda *tensors: dense_attention(*tensors, segments),
        randn(dtype, (tokens, queries, dim), (tokens, kv, dim), (tokens, kv, dim)),
    )


def test_torchs_attention_holds_a_shared_prompt_once():
    """Memory is then linear in the tokens, however large the group."""
    segments = [Segment(500), *[Segment(1, 0)] * 40]
    qkv = [t.requires_grad_() for t in randn(torch.float32, *[(540, 2, 16)] * 3)]
    with profile(profile_memory=True) as seen:
        out = segment_attention_reference(*qkv, segments)
    kept = sum(event.self_cpu_memory_usage for event in seen.events())
    assert out.requires_grad and 0 < kept < 20 * qkv[1].nbytes  # Copies would take 74 times.


def test_gathering_a_few_rows_at_a_time_changes_nothing(monkeypatch):
    new = randn(torch.float32, (5, 4, 8), (5, 2, 8), (5, 2, 8))
    cache = randn(torch.float32, (10, 16, 2, 8), (10, 16, 2, 8))
    tables = torch.arange(10).view(5, 2), torch.tensor([[16, 1], [3, 0], [16, 16], [1, 0], [9, 4]])
    whole = paged_attention.paged_attention_reference(new, cache, *tables)
    monkeypatch.setattr(paged_attention, "GATHER_BYTES", 9000)
    torch.testing.assert_close(
        paged_attention.paged_attention_reference(new, cache, *tables), whole
    )


def test_the_gpus_kernel_takes_our_arguments():
    runs = Runs.of([5, 2], [np.arange(5), np.arange(7)], torch.device("meta"))
    query, key = (torch.empty(n, h, 64, device="meta").bfloat16() for n, h in ((7, 6), (12, 2)))
    assert flash_attention(query, key, key, runs).shape == query.shape


@pytest.mark.gpu
@given(segment_lists(), HEADS)
def test_the_gpus_kernel(segments, heads):
    tokens, (queries, kv, dim) = sum(segment.length for segment in segments), heads
    check_with_gradients(
        lambda *tensors: segment_attention(*(t.cuda() for t in tensors), segments).cpu(),
        lambda *tensors: dense_attention(*tensors, segments),
        randn(torch.bfloat16, (tokens, queries, dim), (tokens, kv, dim), (tokens, kv, dim)),
    )


@given(st.integers(0, 140), st.sampled_from([2, 7, 48, 576, 1100]), st.sampled_from([8, 20, 72]))
def test_frozen_linear(rows, width, outputs):
    x, weight = randn(torch.bfloat16, (1, rows, width), (outputs, width))
    if multiply := frozen_linear(weight):
        expected = x.transpose(0, 1).double() @ weight.double().t()
        torch.testing.assert_close(
            multiply(x.transpose(0, 1)).double(), expected, rtol=2**-8, atol=1e-3
        )


@given(st.integers(1, 700), st.sampled_from([0.3, 1, 4]), st.sampled_from([0.01, 0.5, 0.9, 0.999]))
def test_nucleus_floor(width, temperature, top_p):
    (logits,) = randn(torch.float32, (5, width))
    logits = functional.pad(3 * logits, (0, 3), value=-torch.inf)
    probabilities = (logits.double() / temperature).softmax(dim=1)
    for find in (nucleus_floor, nucleus_floor_reference):
        floors = find(logits, temperature, top_p)[:, None]
        assert ((probabilities * (logits >= floors)).sum(dim=1) > top_p - 1e-5).all()
        assert ((probabilities * (logits > floors)).sum(dim=1) < top_p + 1e-5).all()


@given(DTYPES, st.integers(1, 50), st.integers(1, 36), HEADS)
def test_decoding_from_pages_gives_the_trainers_bits(dtype, shared, own, heads):
    tokens, (queries, kv, dim) = shared + own, heads
    qkv = randn(dtype, (tokens, queries, dim), (tokens, kv, dim), (tokens, kv, dim))
    cache = KVCache(CacheShape(1, kv, dim, dtype), 9, torch.device("cpu"))
    prefix = Prefix((0,) * shared, pages=[7, 2, 5, 0][: pages_for(shared)])
    rollout = Rollout(Request(0, (0,) * (shared + 1), own), prefix, pages=[8, 1, 4])
    outputs = [PrefillBatch.of([prefix], cache).attend(0, *(t[:shared] for t in qkv))]
    for place in range(shared, tokens):
        new = (t[place : place + 1] for t in qkv)
        outputs.append(DecodeBatch.of([rollout], cache, 0).attend(0, *new))
        rollout.tokens.append(0)
    trained = segment_attention(*qkv, [Segment(shared), Segment(own, 0)])
    if dim % 16 == 0:
        assert torch.equal(torch.cat(outputs), trained)
    torch.testing.assert_close(
        torch.cat(outputs), trained, atol=2e-2 if dtype.itemsize == 2 else 1e-5, rtol=0.02
    )


@pytest.mark.parametrize("kernels", [True, False])
@given(DTYPES, st.integers(0, 70), st.sampled_from([1, 61, 2048, 4100]), st.floats(0.5, 2))
def test_log_probs_and_entropy(kernels, dtype, rows, vocabulary, temperature):
    targets, shard = torch.arange(rows) * 977 % vocabulary, log_probs.VocabShard(0, vocabulary)

    def plain(hidden, weight):
        whole = (hidden @ weight[:vocabulary].t() / temperature).log_softmax(dim=1)
        return torch.stack([whole[torch.arange(rows), targets], -(whole.exp() * whole).sum(dim=1)])

    hidden, weight = randn(dtype, (rows, 12), (vocabulary + 5, 12))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logit_blocks, "has_kernels", lambda tensor: kernels)
        check_with_gradients(
            lambda *tensors: torch.stack(
                log_probs.log_probs_and_entropy(*tensors, targets, shard, temperature)
            ),
            plain,
            [hidden / 2, weight],
        )


def test_the_logits_of_a_batch_never_exist_at_once():
    rows, vocabulary = 512, 32768
    hidden, weight = (t.requires_grad_() for t in randn(torch.float32, (rows, 8), (vocabulary, 8)))
    with torch.profiler.profile(profile_memory=True) as profile:
        scores = log_probs.log_probs_and_entropy(
            hidden, weight, torch.arange(rows), log_probs.VocabShard(0, vocabulary), 1.0
        )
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
