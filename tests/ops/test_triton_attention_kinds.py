"""The Triton kernels' windows, sinks and latents against plain attention in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_rl.errors import InputError
from megatron_rl.ops.triton import paged_attention
from megatron_rl.ops.triton.paged_attention import decode, prefill
from tests.support.triton_checks import DTYPES, assert_near, randn
from tests.support.triton_pages import Cache, decoding_batch, plain_attention

pytestmark = pytest.mark.triton


def check(attention, cache, batch, window=None, has_sinks=False):
    sinks = 3 * randn(cache.dtype, cache.heads[:1])[0] if has_sinks else None
    out = cache.attend(attention, batch, 0.2, window=window, sinks=sinks)
    assert out.is_contiguous() and out.dtype == cache.dtype
    assert_near(out, plain_attention(batch, 0.2, window, sinks), cache.dtype)


def chunked_batch(cache, shared, chunks):
    """Each chunk pairs a sequence's cached tokens with its new ones."""
    prefix = cache.add(shared, shared) if shared else None
    return [(cache.add(cached + count, cached, prefix), cached) for cached, count in chunks]


@pytest.mark.parametrize(
    ("dtype", "groups", "window", "has_sinks"),
    [
        # The siblings' windows start in different splits, and the leader's misses the prefix.
        (torch.float32, [(560, [140, 1, 100, 128])], 128, True),
        (torch.bfloat16, [(70, [600]), (0, [2])], 100, False),
        (torch.float32, [(9, [3])], None, True),
    ],
)
def test_decode_with_windows_and_sinks(dtype, groups, window, has_sinks):
    cache = Cache((2, 1, 16), dtype)
    check(decode, cache, decoding_batch(cache, groups), window, has_sinks)


@pytest.mark.parametrize(
    ("dtype", "window", "has_sinks"), [(torch.float32, 150, True), (torch.bfloat16, 5, False)]
)
def test_prefill_with_windows_and_sinks(dtype, window, has_sinks):
    cache = Cache((2, 1, 16), dtype)
    check(prefill, cache, chunked_batch(cache, 200, [(0, 70), (260, 9)]), window, has_sinks)


@pytest.mark.parametrize("attention", [decode, prefill])
@pytest.mark.parametrize(
    ("dtype", "heads", "latent", "rope"),
    [(torch.float32, 3, 24, 8), pytest.param(torch.bfloat16, 128, 512, 64, marks=pytest.mark.slow)],
)
def test_latents(attention, dtype, heads, latent, rope):
    cache = Cache((heads, 1, latent + rope), dtype, pages=8, latent=latent)
    batch = decoding_batch(cache, [(20, [3, 2] if heads < 128 else [3])])
    check(attention, cache, batch)
    keys, values = cache.layer.keys, cache.layer.values
    assert values.data_ptr() == keys.data_ptr() and keys.untyped_storage().nbytes() == keys.nbytes
    assert keys.isfinite().sum() == (20 + sum(len(run.key) for run, _ in batch)) * (latent + rope)


@pytest.mark.parametrize("attention", [decode, prefill])
def test_the_check_notices_a_wrong_window_or_sink(attention):
    cache = Cache((2, 1, 16), torch.bfloat16)
    batch, (sinks,) = decoding_batch(cache, [(9, [3])]), randn(torch.bfloat16, (2,))
    out = cache.attend(attention, batch, 0.3, window=5, sinks=sinks)
    assert_near(out, plain_attention(batch, 0.3, 5, sinks), torch.bfloat16)
    for wrong in ((4, sinks), (6, sinks), (5, None), (5, sinks.flip(0))):
        with pytest.raises(AssertionError):
            assert_near(out, plain_attention(batch, 0.3, *wrong), torch.bfloat16)
    with pytest.raises(InputError, match="one sink each"):
        cache.attend(attention, batch, 0.3, sinks=sinks[:1])


LENGTHS = st.sampled_from([1, 2, 63, 64, 65, 128, 130, 511, 512, 513, 1100])
WINDOWS = st.sampled_from([1, 2, 64, 65, 128, 512, 514, 700, 5000])
HEADS = st.sampled_from([(1, 1, 16), (6, 2, 8), (24, 1, 20)])
GROUPS = st.tuples(st.just(0) | LENGTHS, st.lists(LENGTHS, min_size=1, max_size=4))
CHUNKS = st.lists(st.tuples(st.just(0) | LENGTHS, st.integers(1, 90)), min_size=1, max_size=2)


@pytest.mark.slow
@settings(max_examples=30)
@given(DTYPES, HEADS, st.lists(GROUPS, min_size=1, max_size=2), WINDOWS, st.booleans())
def test_decode_with_any_window(dtype, heads, groups, window, has_sinks):
    cache = Cache(heads, dtype, pages=200)
    check(decode, cache, decoding_batch(cache, groups), window, has_sinks)


@pytest.mark.slow
@settings(max_examples=30)
@given(DTYPES, HEADS, st.just(0) | LENGTHS, CHUNKS, WINDOWS, st.booleans())
def test_prefill_with_any_window(dtype, heads, shared, chunks, window, has_sinks):
    cache = Cache(heads, dtype)
    check(prefill, cache, chunked_batch(cache, shared, chunks), window, has_sinks)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    DTYPES,
    st.sampled_from([2, 5, 16, 40, 128]),
    st.sampled_from([(8, 2), (32, 16), (48, 24), (512, 64)]),
    st.sampled_from([0, 64, 70, 530]),
    st.lists(st.sampled_from([1, 64, 65, 130]), min_size=1, max_size=3),
)
def test_any_latents(dtype, heads, widths, shared, lengths):
    cache = Cache((heads, 1, sum(widths)), dtype, pages=50, latent=widths[0])
    check(decode, cache, decoding_batch(cache, [(shared, lengths)]))
    check(prefill, cache, chunked_batch(cache, shared, [(lengths[0] - 1, 3)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "latent", "window"), [(8, 0, 700), (8, 16, None), (72, 16, None)]
)
def test_a_rows_bits_do_not_depend_on_its_siblings(heads, latent, window, monkeypatch):
    # The interpreter multiplies in NumPy, whose BLAS for AVX2 rounds a row by its place in a tile.
    monkeypatch.setattr("numpy.matmul", lambda a, b, dtype: (a[:, :, None] * b).sum(1, dtype))
    cache = Cache((heads, 1, 24), torch.float32, latent=latent)
    batch = decoding_batch(cache, [(1600, [800, 1, 300, 699])])
    alone = [cache.attend(decode, [row], 0.3, 30, window) for row in batch]
    monkeypatch.setattr(paged_attention, "_PROGRAMS_TO_FILL_A_GPU", 1)
    together = cache.attend(decode, batch, 0.3, window=window)
    assert torch.equal(together, torch.cat(alone))
    assert_near(together, plain_attention(batch, 0.3, window), torch.float32)
