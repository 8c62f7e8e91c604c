"""The sampler draws from the right distribution, whichever kernel and however many shards."""

from dataclasses import replace
from datetime import timedelta

import pytest
import torch
from scipy import stats
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from megatron_rl import SamplingParams
from megatron_rl.engine import sampler
from megatron_rl.engine.sampler import sample
from megatron_rl.ops.log_probs import VocabShard
from megatron_rl.ops.sampling import gumbel_draw_reference
from megatron_rl.runtime.job import joined
from megatron_rl.util.keys import mix
from tests.support.noise import noise_keys
from tests.support.ranks import on_ranks

DRAWS = 40_000
LOGITS = torch.linspace(-3, 2, 50)[torch.arange(50) * 17 % 50]
SETTINGS = [
    SamplingParams(max_new_tokens=1, **settings)
    for settings in (
        {},
        {"temperature": 0.6, "top_p": 0.8},
        {"temperature": 1.7, "top_k": 9},
        {"top_k": 12, "top_p": 0.7},
    )
]


@pytest.fixture(params=["c++", "torch"])
def either_kernel(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(sampler, "gumbel_draw", gumbel_draw_reference)


def draw(logits, params, keys):
    drawn = sample(logits.expand(len(keys), -1), keys, VocabShard(0, len(logits)), params)
    return drawn[:, 0].long(), drawn[:, 1]


def by_sample(count=DRAWS):
    return noise_keys(1, range(count), [0] * count)


def transformers_distribution(logits, params):
    scores = TemperatureLogitsWarper(float(params.temperature))(None, logits[None].double())
    if params.top_k > 0:
        scores = TopKLogitsWarper(params.top_k)(None, scores)
    if params.top_p:
        scores = TopPLogitsWarper(params.top_p)(None, scores)
    return scores[0].softmax(0)


def p_value(tokens, probabilities):
    counts, possible = torch.bincount(tokens, minlength=len(probabilities)), probabilities > 0
    if counts[~possible].any():
        return 0.0
    return stats.chisquare(counts[possible], probabilities[possible] * len(tokens)).pvalue


@pytest.mark.parametrize("params", SETTINGS)
def test_tokens_follow_the_distribution(either_kernel, params):
    expected = transformers_distribution(LOGITS, params)
    along_a_response = noise_keys(1, [5] * DRAWS, range(DRAWS))
    for keys in (by_sample(), along_a_response):
        tokens, log_probs = draw(LOGITS, params, keys)
        assert p_value(tokens, expected) > 1e-3
        torch.testing.assert_close(log_probs, (LOGITS / params.temperature).log_softmax(0)[tokens])
    too_hot, _ = draw(LOGITS, replace(params, temperature=params.temperature * 1.25), by_sample())
    assert p_value(too_hot, expected) < 1e-6


def test_neighbouring_keys_are_independent():
    count, flat = DRAWS, torch.zeros(6)
    base, _ = draw(flat, SETTINGS[0], by_sample())
    for keys in (
        noise_keys(2, range(count), [0] * count),
        noise_keys(1, range(1, count + 1), [0] * count),
        noise_keys(1, range(count), [1] * count),
    ):
        pairs = base * 6 + draw(flat, SETTINGS[0], keys)[0]
        assert p_value(pairs, torch.full((36,), 1 / 36, dtype=torch.float64)) > 1e-3


def test_a_long_tail_of_rare_tokens_gets_its_share():
    logits = torch.full((30_000,), -13.0)
    logits[0] = 0
    tokens, _ = draw(logits, SETTINGS[0], by_sample(10_000))
    share = 1 - float(logits.softmax(0)[0])
    assert stats.binomtest(int((tokens > 0).sum()), len(tokens), share).pvalue > 1e-3


def test_a_wide_nucleus_is_found():
    logits, params = torch.linspace(0, -3, 1000), replace(SETTINGS[0], top_p=0.9)
    tokens, _ = draw(logits, params, by_sample())
    assert p_value(tokens, transformers_distribution(logits, params)) > 1e-3


def test_greedy_takes_the_first_of_equal_logits(either_kernel):
    params = SamplingParams(max_new_tokens=1, temperature=0)
    assert draw(torch.tensor([1.0, 3.0, 3.0]), params, by_sample(9))[0].tolist() == [1] * 9


def draw_from_shards():
    with joined(torch.device("cpu"), timedelta(minutes=1)) as job:
        world = job.everyone
        first_id = 32 * world.rank  # The second shard is partly padding, and the third wholly.
        padded = torch.cat([LOGITS, torch.full((46,), 99.0)])[first_id : first_id + 32]
        shard = VocabShard(first_id, min(max(50 - first_id, 0), 32), world.group)
        return [sample(padded.repeat(500, 1), by_sample(500), shard, p) for p in SETTINGS]


def test_shards_draw_what_one_rank_draws():
    for params, drawn in zip(SETTINGS, on_ranks(3, draw_from_shards), strict=True):
        tokens, log_probs = draw(LOGITS, params, by_sample(500))
        assert drawn[:, 0].tolist() == tokens.tolist()
        torch.testing.assert_close(drawn[:, 1], log_probs)


def test_the_noise_never_changes():
    """Recordings and resumed runs rely on it."""
    assert mix(0, [0, 1]).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]  # SplitMix64's own.
    tokens, _ = draw(torch.zeros(1000), SETTINGS[0], by_sample(4))
    assert tokens.tolist() == [429, 778, 269, 704]
