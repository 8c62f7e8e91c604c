import math
from itertools import chain, combinations, combinations_with_replacement

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import Sample
from megatron_rl.algorithms.advantages import ESTIMATORS, build_experiences, standardised
from megatron_rl.algorithms.losses import PolicyLoss
from megatron_rl.batch.packing import Packing, pack, share_out
from megatron_rl.config import Config, LossConfig, SamplingConfig
from megatron_rl.rollout.evaluation import pass_at_k


@pytest.mark.parametrize("name", ESTIMATORS)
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
    assert [e.sample.reward for e in experiences] == [1, 1, 0.5, -1]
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
    assert list(metrics.values()) == [8, 0, 2, 1]
    experiences, metrics = build_experiences(
        samples, Config(loss=LossConfig(grpo_filter_groups_with_same_reward=True))
    )
    assert [e.sample for e in experiences] == samples[:4]
    assert list(metrics.values()) == [4, 4, 2, 1]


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
    loss, sums = PolicyLoss(
        config, advantages, torch.arange(3), torch.ones(3), other - 200, other, other
    )(log_probs, torch.zeros(3))
    loss.backward()
    assert log_probs.grad.isfinite().all() and all(value.isfinite() for value in sums.values())


@st.composite
def samples_to_pack(draw):
    prompt = draw(st.sampled_from([(9,), (1, 2), (1, 2, 3, 4, 5)]))
    response = tuple(draw(st.lists(st.integers(10, 99), max_size=9)))
    mask = draw(st.none() | st.tuples(*[st.integers(0, 1)] * len(response)))
    return Sample(prompt_tokens=prompt, response_tokens=response, loss_mask=mask)


def visible_tokens(batch, row):
    starts = np.cumsum([0, *(segment.length for segment in batch.segments)])
    own = np.searchsorted(starts, row, side="right") - 1
    prefix = batch.segments[own].prefix
    shared = range(0) if prefix is None else range(starts[prefix], starts[prefix + 1])
    places = [*shared, *range(starts[own], row + 1)]
    assert batch.positions[places].tolist() == list(range(len(places)))
    return tuple(batch.tokens[places].tolist())


@given(
    st.lists(samples_to_pack(), max_size=10),
    st.builds(
        Packing,
        max_samples=st.none() | st.integers(1, 4),
        max_tokens=st.none() | st.integers(1, 40),
        length_multiple=st.integers(1, 8),
        pipeline_depth=st.integers(1, 3),
    ),
)
def test_every_trained_token_is_predicted_once_from_its_own_context(samples, packing):
    batches = pack(samples, packing, torch.device("cpu"))
    found = [
        (int(owner), visible_tokens(batch, int(row)), int(target))
        for batch in batches
        for owner, row, target in zip(batch.owners, batch.rows, batch.targets, strict=True)
    ]
    assert found == [
        (owner, sample.prompt_tokens + sample.response_tokens[:place], token)
        for owner, sample in enumerate(samples)
        for place, token in enumerate(sample.response_tokens)
        if sample.loss_mask is None or sample.loss_mask[place]
    ]
    assert batches
    for batch in batches:
        members = len(batch.owners.unique())
        assert len(batch.tokens) and len(batch.tokens) % packing.length_multiple == 0
        assert members <= (packing.max_samples or math.inf)
        if packing.max_tokens and not packing.max_samples and members > 1:
            assert len(batch.tokens) < packing.max_tokens + packing.length_multiple


@given(st.lists(st.integers(1, 30), max_size=8), st.integers(1, 4))
def test_no_split_into_runs_has_a_lighter_fullest_part(lengths, parts):
    samples = [Sample(prompt_tokens=(1,), response_tokens=(2,) * n) for n in lengths]
    shares = share_out(samples, Packing(), parts)
    assert len(shares) == parts and [*chain(*shares)] == list(range(len(lengths)))
    best = min(
        max(map(sum, np.split(lengths, cuts)))
        for cuts in combinations_with_replacement(range(len(lengths) + 1), parts - 1)
    )
    assert max(sum(lengths[place] for place in share) for share in shares) == best


def test_a_shared_prompt_is_packed_once():
    group = [Sample(prompt_tokens=tuple(range(50)), response_tokens=(1, 2, 3))] * 8
    (batch,) = pack(group, Packing(), torch.device("cpu"))
    assert len(batch.tokens) == 49 + 8 * 3


@pytest.mark.parametrize("passed", range(7))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(passed):
    for k in (1, 2, 4, 6):
        subsets = list(combinations([place < passed for place in range(6)], k))
        assert pass_at_k(6, passed, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))
