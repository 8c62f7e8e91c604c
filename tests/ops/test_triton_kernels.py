"""Each Triton kernel against plain torch in float64: on a GPU if there is one, else interpreted."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from megatron_rl.ops.native import recorded_calls
from megatron_rl.ops.pages import CACHED, Spans
from megatron_rl.ops.sampling import gumbel_draw_reference
from megatron_rl.ops.triton import paged_attention, rowwise
from megatron_rl.ops.triton.experts import ExpertWeights, grouped_experts
from megatron_rl.ops.triton.gumbel_draw import gumbel_draw
from megatron_rl.ops.triton.logit_blocks import differentiate_logits, summarise_logits
from megatron_rl.ops.triton.paged_attention import decode, prefill
from megatron_rl.ops.triton.sampling_floor import sampling_floor
from tests.support.ops import plain_glu
from tests.support.triton_checks import DEVICE, DTYPES, assert_near, randn
from tests.support.triton_pages import Cache, decoding_batch, plain_attention

pytestmark = pytest.mark.triton

# Query heads, KV heads and the head size.
HEADS = st.sampled_from([(1, 1, 16), (6, 2, 8), (5, 1, 80), (7, 1, 20), (16, 1, 128), (2, 1, 256)])
SCALES = st.sampled_from([0.05, 0.3])


def with_gradients(function, inputs, d_out):
    leaves = [tensor.double().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, d_out.double())


LENGTHS = st.sampled_from([1, 2, 63, 64, 65, 130, 512, 513])
GROUPS = st.tuples(st.just(0) | LENGTHS, st.lists(LENGTHS, min_size=1, max_size=3))


@settings(max_examples=9)
@given(DTYPES, HEADS, st.lists(GROUPS, min_size=1, max_size=2), SCALES, st.sampled_from([0, 20]))
@example(torch.bfloat16, (16, 1, 16), [(1100, [1, 2, 3, 4, 5, 70]), (3, [1, 1])], 0.3, 0)
@example(torch.float32, (2, 1, 8), [(4200, [1030])], 0.3, 0)
@example(torch.bfloat16, (2, 1, 256), [(70, [3, 40])], 0.05, 0)
@example(torch.float32, (71, 1, 8), [(70, [3, 40])], 0.3, 0)
def test_decode(dtype, heads, groups, scale, spare_columns):
    cache = Cache(heads, dtype)
    batch = decoding_batch(cache, groups)
    out = cache.attend(decode, batch, scale, spare_columns)
    assert out.is_contiguous() and out.dtype == dtype
    assert_near(out, plain_attention(batch, scale), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rows_bits_do_not_depend_on_its_batch(dtype, monkeypatch):
    # The interpreter multiplies in NumPy, whose BLAS for AVX2 rounds a row by its place in a tile.
    monkeypatch.setattr("numpy.matmul", lambda a, b, dtype: (a[:, :, None] * b).sum(1, dtype))
    cache = Cache((16, 1, 16), dtype)
    batch = decoding_batch(cache, [(0, [5]), (2100, [3, 1, 1, 2, 1100]), (70, [9])])
    alone = {row: cache.attend(decode, [batch[row]], 0.3, 30)[0] for row in (0, 3, 5, 6)}
    # With only two lanes, each must take several splits.
    monkeypatch.setattr(paged_attention, "_PROGRAMS_TO_FILL_A_GPU", 1)
    together = cache.attend(decode, batch, 0.3)
    assert all(torch.equal(together[row], out) for row, out in alone.items())


def test_padding_rows_leave_the_others_alone():
    cache = Cache((4, 2, 8), torch.float32)
    batch = decoding_batch(cache, [(9, [4, 2]), (0, [1])])
    padded = cache.attend(decode, batch + batch[-1:] * 3, 0.3)
    assert torch.equal(padded[:3], cache.attend(decode, batch, 0.3)) and padded.isfinite().all()


CHUNKS = st.tuples(st.sampled_from([0, 1, 63, 64, 150]), st.integers(1, 70))


@settings(max_examples=7)
@given(DTYPES, HEADS, CHUNKS, st.lists(CHUNKS, max_size=2), SCALES)
@example(torch.bfloat16, (2, 1, 256), (10, 40), [(70, 3)], 0.05)
def test_prefill(dtype, heads, prefix_chunk, chunks, scale):
    """The prefix's last chunk is in the same batch as the sequences that continue it."""
    cache = Cache(heads, dtype)
    prefix = cache.add(sum(prefix_chunk), prefix_chunk[0])
    batch = [(cache.add(cached + count, cached, prefix), cached) for cached, count in chunks]
    batch.insert(len(batch) // 2, (prefix, prefix_chunk[0]))
    out = cache.attend(prefill, batch, scale, spare_columns=1)
    assert out.is_contiguous() and out.dtype == dtype
    assert_near(out, plain_attention(batch, scale), dtype)
    stored = sum(len(run.key) for run, _ in batch) * heads[1] * heads[2]
    assert cache.layer.keys.isfinite().sum() == cache.layer.values.isfinite().sum() == stored


@pytest.mark.long
def test_prefill_finds_its_span_among_many():
    cache = Cache((1, 1, 8), torch.float32, pages=140)
    batch = [(cache.add(1 + number % 3, 0), 0) for number in range(131)]
    assert_near(cache.attend(prefill, batch, 0.3), plain_attention(batch, 0.3), torch.float32)


@pytest.mark.parametrize("attention", [decode, prefill])
def test_recorded_launches_follow_a_cache_that_moved(attention):
    cache, calls = Cache((4, 2, 8), torch.float32), []
    batch = decoding_batch(cache, [(70, [3, 66])])
    token = recorded_calls.set(calls)
    out = cache.attend(attention, batch, 0.3)
    recorded_calls.reset(token)
    cache.move()
    out.zero_()
    for call in calls:
        call()
    assert_near(out, plain_attention(batch, 0.3), torch.float32)


@pytest.mark.parametrize("attention", [decode, prefill])
@pytest.mark.parametrize("shift", [-1, 1])
def test_the_check_notices_a_context_that_is_off_by_one(attention, shift):
    def faulty(query, key, value, pages, spans, *settings):
        spans.rows[1, CACHED] += shift
        return attention(query, key, value, pages, spans, *settings)

    cache = Cache((4, 2, 16), torch.bfloat16)
    batch = decoding_batch(cache, [(9, [3, 6])])
    out = cache.attend(faulty, batch, 0.3)
    with pytest.raises(AssertionError):
        assert_near(out, plain_attention(batch, 0.3), torch.bfloat16)


@pytest.mark.parametrize("attention", [decode, prefill])
def test_attention_takes_no_rows(attention):
    query, key = randn(torch.float32, (0, 4, 8), (0, 2, 8))
    table, rows = (torch.zeros(n, 6, dtype=torch.int32, device=DEVICE) for n in (1, 0))
    pages = Cache((4, 2, 8), torch.float32).layer
    assert attention(query, key, key, pages, Spans(table, rows), 1.0).shape == query.shape


ROWS = st.sampled_from([0, 1, 3, 20])
WIDTHS = st.sampled_from([2, 8, 48, 128, 1100, 2100])


@settings(max_examples=15)
@given(DTYPES, ROWS, WIDTHS, st.sampled_from([0.0, 1.0]))
def test_rms_norm(dtype, rows, width, offset):
    x, weight, d_out = randn(dtype, (rows, 2, width), (width,), (rows, 2, width))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rowwise, "_MOST_PARTIAL_SUMS", 3)
        gradients = rowwise.rms_norm_backward(x, weight, d_out, 1e-2, offset)
    actual = rowwise.rms_norm(x, weight, 1e-2, offset), *gradients
    expected = with_gradients(
        lambda x, weight: (
            x * (x.square().mean(-1, keepdim=True) + 1e-2).rsqrt() * (offset + weight)
        ),
        (x, weight),
        d_out,
    )
    for ours, plain in zip(actual, expected, strict=True):
        assert ours.dtype == dtype
        assert_near(ours, plain, dtype)


@pytest.mark.parametrize("gelu", [False, True])
@settings(max_examples=15)
@given(DTYPES, ROWS, WIDTHS, st.sampled_from([1, 100]))
def test_swiglu(gelu, dtype, rows, width, size):
    x, d_out = randn(dtype, (rows, 1, 2 * width), (rows, 1, width))
    out, d_x = with_gradients(lambda x: plain_glu(x, gelu), [x * size], d_out)
    assert_near(rowwise.swiglu(x * size, gelu), out, dtype)
    assert_near(rowwise.swiglu_backward(x * size, d_out, gelu), d_x, dtype)


@settings(max_examples=20)
@given(DTYPES, st.integers(0, 80), st.integers(1, 3), st.integers(1, 40))
def test_rotate(dtype, tokens, heads, half):
    (angles,) = randn(torch.float32, (tokens, half))
    x = randn(dtype, (tokens, heads + 1, 2 * half + 3))[0][:, 1:, :-3]
    turned = torch.complex(*x.double().chunk(2, dim=-1)) * (1j * angles.double()).exp()[:, None]
    expected = torch.cat([turned.real, turned.imag], dim=-1)
    assert_near(rowwise.rotate(x, angles.cos(), angles.sin()), expected, dtype)


@settings(max_examples=15)
@given(DTYPES, ROWS, st.sampled_from([1, 61, 4096, 9000]), st.sampled_from([0.5, 1.0, 2.0]))
def test_logit_blocks(dtype, rows, width, scale):
    logits, d_out = randn(dtype, (rows, width), (rows, 2))
    columns = (torch.arange(rows, device=DEVICE) * 977 + 1) % (width + 2) - 1
    columns[1:3] = torch.tensor([-1, width])[: len(columns[1:3])]
    is_target = torch.arange(width, device=DEVICE) == columns[:, None]

    def summary(logits):
        z = logits * scale
        return torch.stack([z.logsumexp(1), (z.softmax(1) * z).sum(1), (z * is_target).sum(1)], 1)

    def log_prob_and_entropy(logits):
        log_mass, mean, target = summary(logits).unbind(1)
        return torch.stack([target - log_mass, log_mass - mean], 1)

    summarised = summarise_logits(logits, columns, scale)
    assert_near(summarised, summary(logits.double()), torch.float32)
    _, expected = with_gradients(log_prob_and_entropy, [logits], d_out)
    terms = torch.cat([summarised[:, :2], d_out.float()], 1)
    assert differentiate_logits(logits, columns, terms, scale) is logits
    assert_near(logits, expected, dtype)


def keys_for(rows):
    generator = torch.Generator().manual_seed(rows)
    return torch.randint(-(2**31), 2**31, (rows, 2), generator=generator).to(DEVICE, torch.int32)


@settings(max_examples=25)
@given(
    DTYPES,
    st.sampled_from([0, 1, 6]),
    st.sampled_from([1, 64, 700, 2049, 6000]),
    st.sampled_from([0, 0.05, 0.6, 1, 5]),
    st.sampled_from([-torch.inf, 0, 9]),
)
def test_gumbel_draw(dtype, rows, width, temperature, cutoff):
    logits = (3 * randn(dtype, (rows, width + 3))[0])[:, :width]
    arguments = (logits, keys_for(rows), torch.full((rows,), cutoff, device=DEVICE), 1000)
    torch.testing.assert_close(
        gumbel_draw(*arguments, temperature), gumbel_draw_reference(*arguments, temperature)
    )


def test_the_largest_noise_is_accurate():
    """It comes from uniforms so small that 1 - u has lost most of their digits."""
    logits, cutoffs = torch.zeros(2, 60000, device=DEVICE), torch.zeros(2, device=DEVICE)
    arguments = (logits, keys_for(2), cutoffs, 0, 1.0)
    torch.testing.assert_close(
        gumbel_draw(*arguments), gumbel_draw_reference(*arguments), rtol=0, atol=3e-6
    )


@pytest.mark.parametrize("width", [50, 5000])
def test_a_draw_with_ties_infinities_and_nan(width):
    logits = torch.zeros(3, width, device=DEVICE)
    logits[0, [7, 9, width - 1]], logits[1, :-1], logits[2, 30] = 1, -torch.inf, torch.nan
    draws = gumbel_draw(logits, keys_for(3), logits.new_full((3,), -torch.inf), 0, 0)
    assert draws[:2, 1].tolist() == [7, width - 1] and 0 <= draws[2, 1] < width
    assert draws[1, 3] == 0 and draws[2, 3].isnan()


@settings(max_examples=20)
@given(
    DTYPES,
    st.sampled_from([1, 7, 64, 300]),
    st.sampled_from([0.3, 1, 4]),
    st.sampled_from([-1, 0, 1, 5, 40, 10000]),
    st.sampled_from([0, 0.01, 0.5, 0.9, 0.999, 1]),
    st.booleans(),
)
@example(torch.bfloat16, 4300, 1, 500, 0.9, False)
@example(torch.float32, 2100, 1, 0, 0.9, False)
@example(torch.bfloat16, 300, 4, 40, 0.9, True)
def test_sampling_floor(dtype, width, temperature, top_k, top_p, has_ties):
    uses_top_p = 0 < top_p < 1
    top_k = top_k if uses_top_p else max(top_k, 2)
    (logits,) = randn(dtype, (3, width))
    logits = logits * 3 - torch.tensor([[0], [20], [6]], dtype=dtype, device=DEVICE)
    logits = functional.pad(logits.round() if has_ties else logits, (0, 5), value=-torch.inf)[
        :, :-2
    ]
    floors = sampling_floor(logits, temperature, top_k, top_p)[:, None]

    ranked = logits.double().sort(descending=True).values[:, : top_k if top_k > 0 else None]
    if not uses_top_p:
        assert torch.equal(floors.double(), ranked[:, -1:])
        return
    probabilities = (ranked / temperature).softmax(dim=1)
    assert (ranked == floors).any(dim=1).all()
    assert ((probabilities * (ranked >= floors)).sum(dim=1) > top_p - 1e-5).all()
    assert ((probabilities * (ranked > floors)).sum(dim=1) < top_p + 1e-5).all()


def test_sampling_floor_takes_no_rows():
    assert sampling_floor(torch.zeros(0, 9, device=DEVICE), 1, 3, 0.5).shape == (0,)


@settings(max_examples=15)
@given(
    DTYPES,
    st.sampled_from([0, 1, 7, 40, 150]),
    st.sampled_from([(48, 24), (20, 70), (136, 128)]),
    st.sampled_from([(0, 6), (2, 3), (5, 1)]),
    st.integers(1, 3),
)
@example(torch.bfloat16, 700, (16, 8), (1, 2), 3)
def test_grouped_experts(dtype, tokens, sizes, local_experts, k):
    (hidden, ffn), (first, local) = sizes, local_experts
    x, routing = randn(dtype, (tokens, hidden), (tokens, 7))
    shares, experts = routing.float().softmax(dim=1).topk(k)
    experts -= 1  # Of six experts, and -1.
    gate_up = [weight / hidden**0.5 for weight in randn(dtype, *[(2 * ffn, hidden)] * local)]
    down = [weight / ffn**0.5 for weight in randn(dtype, *[(hidden, ffn)] * local)]
    weights = ExpertWeights(gate_up, down)
    down[0] *= 2  # The weights are not copied, so an update shows.

    expected = torch.zeros_like(x, dtype=torch.float64)
    for number in range(local):
        gate, up = (x.double() @ gate_up[number].double().T).chunk(2, dim=1)
        share = (shares * (experts == first + number)).sum(dim=1, keepdim=True)
        expected += share * ((functional.silu(gate) * up) @ down[number].double().T)
    out = grouped_experts(x, experts, shares, weights, first)
    assert out.dtype == torch.float32
    assert_near(out, expected, dtype)


@pytest.mark.parametrize(
    ("dtype", "tokens", "biased", "clamp"),
    [
        (torch.bfloat16, 5, (True, True), 7.0),
        (torch.float32, 40, (True, True), 0.5),
        (torch.float32, 3, (True, False), None),
        (torch.float32, 3, (False, True), 1.0),
    ],
)
def test_experts_with_biases_and_a_clamp(dtype, tokens, biased, clamp):
    hidden, ffn = 20, 70
    x, routing = randn(dtype, (tokens, hidden), (tokens, 4))
    shares, experts = routing.float().softmax(dim=1).topk(2)
    gate_up, down = randn(dtype, *[(2 * ffn, hidden)] * 3), randn(dtype, *[(hidden, ffn)] * 3)
    # Each bias starts one element past an aligned address.
    biases = [[b[1:] for b in randn(dtype, *[(width + 1,)] * 3)] for width in (2 * ffn, hidden)]
    given_biases = [each if has else None for each, has in zip(biases, biased, strict=True)]
    weights = ExpertWeights(gate_up, down, *given_biases, clamp)
    biases[1][0] *= 30  # The biases are not copied, so an update shows.

    expected = torch.zeros_like(x, dtype=torch.float64)
    for number in range(3):
        inner = x.double() @ gate_up[number].double().T + biased[0] * biases[0][number]
        gate, up = inner.chunk(2, dim=1)
        if clamp:
            gate = gate.clamp(max=clamp)
            activated = gate * (1.702 * gate).sigmoid() * (up.clamp(-clamp, clamp) + 1)
        else:
            activated = functional.silu(gate) * up
        result = activated @ down[number].double().T + biased[1] * biases[1][number]
        expected += (shares * (experts == 1 + number)).sum(dim=1, keepdim=True) * result
    assert_near(grouped_experts(x, experts, shares, weights, 1), expected, dtype)


@pytest.mark.parametrize(
    ("dtype", "tokens", "rank"),
    [(torch.float32, 5, 1), (torch.bfloat16, 9, 35), (torch.bfloat16, 300, 7)],
)
def test_experts_with_adapters(dtype, tokens, rank):
    shapes = (48, 40), (40, 24)
    x, routing = randn(dtype, (tokens, 40), (tokens, 3))
    shares, experts = routing.float().softmax(dim=1).topk(2)
    plain = [[weight / 6 for weight in randn(dtype, *[shape] * 3)] for shape in shapes]
    factors = []
    for outputs, inputs in shapes:
        drawn = [f / 4 for f in randn(dtype, *[(rank, inputs), (outputs, rank)] * 3)]
        factors.append(list(zip(drawn[::2], drawn[1::2], strict=True)))

    expected = torch.zeros_like(x, dtype=torch.float64)
    for number in range(3):
        gate_up, down = (
            weights[number].double() + pairs[number][1].double() @ pairs[number][0].double()
            for weights, pairs in zip(plain, factors, strict=True)
        )
        gate, up = (x.double() @ gate_up.T).chunk(2, dim=1)
        share = (shares * (experts == number)).sum(dim=1, keepdim=True)
        expected += share * ((functional.silu(gate) * up) @ down.T)
    weights = ExpertWeights(*plain, None, None, None, *factors)
    assert_near(grouped_experts(x, experts, shares, weights, 0), expected, dtype)


def test_expert_weights_that_the_kernel_cannot_read_are_refused():
    gate_up, down, flat = randn(torch.float32, (8, 4), (4, 4), (17,))
    for unreadable in (flat[1:].view(4, 4), down.T):
        with pytest.raises(ValueError, match="contiguous and aligned"):
            ExpertWeights([gate_up], [unreadable])
    with pytest.raises(ValueError, match="differs in shape"):
        ExpertWeights([gate_up, down], [down, down])
    for options, message in (
        ({"down_biases": [flat[:8]]}, "differs in shape"),
        ({"down_biases": [flat[:8:2]]}, "biases of expert 0 must be contiguous"),
        ({"gate_up_biases": []}, "have 0 biases"),
        ({"clamp": 0.0}, "must be positive"),
    ):
        with pytest.raises(ValueError, match=message):
            ExpertWeights([gate_up], [down], **options)
