import math
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import Sample
from megatron_rl.algorithms.advantages import ESTIMATORS, standardised
from megatron_rl.algorithms.columns import (
    ADVANTAGE,
    ENTROPY,
    LOG_PROB,
    OLD,
    REFERENCE,
    SAMPLE_ID,
    WEIGHT,
)
from megatron_rl.algorithms.losses import PolicyLoss
from megatron_rl.config import Config, LossConfig, SamplingConfig
from megatron_rl.record import ROLLOUT_LOG_PROBS
from megatron_rl.rollout.evaluation import pass_at_k
from tests.support.steps import build_experiences


@pytest.mark.parametrize("name", [name for name in ESTIMATORS if name != "ppo"])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [1e300] * 2, [7.0]])
def test_constant_and_single_groups_have_exactly_no_advantage(rewards, name):
    assert ESTIMATORS[name]([rewards, [0.0, 1.0]])[0] == [0.0] * len(rewards)


@given(st.lists(st.lists(st.integers(-9, 9), min_size=2, max_size=6), min_size=1, max_size=4))
def test_each_estimator_follows_its_paper(groups):
    centred = [np.array(group) - np.mean(group) for group in groups]
    batch = np.concatenate(centred)
    expected = {
        "dr_grpo": batch,
        "rloo": [r - np.delete(g, i).mean() for g in groups for i, r in enumerate(g)],
        "reinforce_plus_plus_baseline": (batch - batch.mean()) / (batch.std(ddof=1) + 1e-6),
    }
    for name, values in expected.items():
        assert np.concatenate(ESTIMATORS[name](groups)) == pytest.approx(values, abs=1e-6)


def test_the_overlong_penalty_is_dapos():
    samples = [Sample(response_tokens=(5,) * n, reward=1.0) for n in (3, 6, 7, 10)]
    loss = LossConfig("dr_grpo", overlong_buffer_len=4, overlong_penalty_factor=2)
    config = Config(loss=loss, sampling=SamplingConfig(rollout_max_response_len=10))
    experiences, _ = build_experiences(samples, config)
    # The rewards become 1, 1, 0.5 and -1.
    assert [e.advantage for e in experiences] == [0.625, 0.625, 0.125, -1.375]


def test_seven_against_one():
    *seven, one = standardised([0.0] * 7 + [1.0])
    assert one == pytest.approx(0.875 / (math.sqrt(1 / 8) + 1e-6), rel=1e-12)
    assert seven == pytest.approx([-one / 7] * 7)


@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=16))
def test_advantages_follow_the_formula_and_are_bounded(rewards):
    advantages, values = standardised(rewards), np.array(rewards)
    expected = (values - values.mean()) / (values.std(ddof=1) + 1e-6)
    assert advantages == pytest.approx(expected, abs=1e-3)
    assert max(map(abs, advantages)) <= math.sqrt(len(rewards))


def test_groups_of_unequal_size_are_judged_apart():
    rewards = {0: [1.0, 0.0, 0.0, 1.0], 1: [5.0, None, 5.0, 5.0], 2: [9.0]}
    samples = [Sample(group_index=g, reward=r) for g, group in rewards.items() for r in group]
    experiences, metrics = build_experiences(samples, Config())
    size = 0.5 / (math.sqrt(1 / 3) + 1e-6)
    assert [e.advantage for e in experiences] == pytest.approx(
        [size, -size, -size, size, 0, 0, 0, 0]
    )
    assert list(metrics.values()) == [8, 0, 2, 2 / 3, 0, 1]
    experiences, metrics = build_experiences(
        samples, Config(loss=LossConfig(grpo_filter_groups_with_same_reward=True))
    )
    assert [e.sample for e in experiences] == samples[:4]
    assert list(metrics.values()) == [4, 4, 2, 2 / 3, 0, 1]


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("name", ["ppo", "gspo", "cispo"])
@pytest.mark.parametrize("log_ratio", [200.0, -200.0])
def test_a_huge_log_ratio_gives_no_nan(log_ratio, name, level):
    log_probs = torch.full((3,), -300.0, requires_grad=True)
    other = log_probs.detach() - log_ratio
    config = LossConfig(
        policy_loss=name,
        grpo_kl_beta=0.1,
        rl_importance_sampling_truncation_coef=2,
        importance_sampling_level=level,
    )
    advantages = torch.tensor([1.0, -1.0, 0.0])
    columns = {ADVANTAGE: advantages, SAMPLE_ID: torch.arange(3), WEIGHT: torch.ones(3)}
    columns |= {ROLLOUT_LOG_PROBS: other - 200, OLD: other, REFERENCE: other}
    columns |= {LOG_PROB: log_probs, ENTROPY: torch.zeros(3)}
    loss, terms, means = PolicyLoss(config, weights_move=True)(columns)
    loss.backward()
    values = [loss, *terms.values(), *(mean.total for mean in means.values())]
    assert log_probs.grad.isfinite().all() and all(value.isfinite() for value in values)


@pytest.mark.parametrize("passed", range(7))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(passed):
    for k in (1, 2, 4, 6):
        subsets = list(combinations([place < passed for place in range(6)], k))
        assert pass_at_k(6, passed, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))
