"""Properties of PPO's estimates and of GDPO, and whole runs of the off-policy losses."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError, Sample, load_rollouts
from megatron_rl.algorithms.critic import Spread, advantages_and_targets
from megatron_rl.config import Config, CriticConfig
from megatron_rl.config.checks import checked
from megatron_rl.config.flags import parse_flags
from tests.support.audits import audit
from tests.support.checkpoints import differing_state, into, iteration
from tests.support.marks import slow
from tests.support.runs import read_metrics, train
from tests.support.steps import build_experiences

NUMBERS = st.lists(st.floats(-5, 5), min_size=1, max_size=40).map(np.array)


@given(NUMBERS, st.floats(0, 1), st.floats(0.01, 2))
def test_length_adaptive_targets_are_plain_returns_and_advantages_take_their_lambda(
    values, gamma, alpha
):
    rewards, count = np.cos(values), len(values)
    adaptive = CriticConfig(gamma=gamma, length_adaptive_alpha=alpha)
    advantages, targets = advantages_and_targets(rewards, values, adaptive)
    returns = [sum(gamma**n * r for n, r in enumerate(rewards[t:])) for t in range(count)]
    fixed = CriticConfig(gamma=gamma, lambd=1 - 1 / max(1, alpha * count))
    assert targets == pytest.approx(returns, abs=1e-9)
    assert advantages == pytest.approx(advantages_and_targets(rewards, values, fixed)[0])


@given(NUMBERS, st.lists(st.integers(0, 40), max_size=5))
def test_a_spread_does_not_depend_on_how_its_numbers_are_split(numbers, cuts):
    found = sum(map(Spread.of, np.split(numbers + 1e4, sorted(cuts))), Spread())
    expected = numbers.var() * len(numbers) / max(len(numbers) - 1, 1)
    assert (found.mean - 1e4, found.variance) == pytest.approx((numbers.mean(), expected), abs=1e-8)


def gdpo(*samples, **settings):
    config = Config().changed(advantage_estimator="gdpo", **settings)
    return [one.advantage for one in build_experiences(list(samples), config)[0]]


def scored(*scores, weights=(1.0, -2.0), **more):
    terms = tuple(zip(weights, scores, strict=True))
    return Sample(reward=sum(w * s for w, s in terms), reward_terms=terms, **more)


def test_under_gdpo_equal_scores_give_0_and_a_failure_is_the_worst_in_each():
    assert gdpo(*[scored(0.35, 0.1)] * 8) == [0] * 8
    failed, group = Sample(reward=-6.0, failure="it raised"), [scored(1, 3), scored(0.5, 1)]
    assert gdpo(*group, failed) == gdpo(*group, scored(0, 3))


def test_under_gdpo_the_length_penalty_is_a_function_of_its_own():
    limits = {"overlong_buffer_len": 4, "rollout_max_response_len": 8}
    group = [Sample(reward=r, response_tokens=(1,) * n) for r, n in ((90, 8), (10, 5), (30, 2))]
    plain = [scored(r, p, weights=(1, 1)) for r, p in ((90, -1), (10, -0.25), (30, 0))]
    assert gdpo(*group, **limits) == pytest.approx(gdpo(*plain))


PPO, CENTRED = "--advantage-estimator=ppo", "--use-score-centering"


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--gamma=0.9"], "--gamma needs --advantage-estimator ppo"),
        (["--kl-coef=0.1"], "--kl-coef needs --advantage-estimator ppo"),
        ([PPO, "--lambd=0.9", "--length-adaptive-alpha=0.05"], "not both"),
        ([PPO, "--grpo-group-size=1", "--dynamic-sampling-max-rounds=2"], "every group of one"),
        ([PPO, "--rollout-temperature=0"], "greedy sampling tries nothing"),
        ([PPO, "--opd-teacher-load=t", "--opd-teacher-only"], "a critic learns from rewards"),
        (["--advantage-estimator=gdpo", "--failure-reward=-1"], "gdpo compares each"),
        (["--policy-loss=dppo", "--use-tis"], "dppo divides by the generator's probability"),
        (["--dppo-mask-low=0.1"], "needs --policy-loss dppo"),
        (["--opsm-delta=0.1"], "needs --use-opsm"),
        ([CENTRED, "--policy-loss=sapo"], "cannot go with --policy-loss"),
        ([CENTRED, "--advantage-estimator=gspo"], "use grpo in place of gspo"),
        ([CENTRED, "--rollout-top-p=0.9", "--no-rollout-sampling-replay"], "what top-p and top-k"),
    ],
)
def test_what_cannot_go_together_is_refused(flags, problem):
    needed = ["--hf-checkpoint=m", "--prompt-data=builtin:arithmetic", "--train-iters=1"]
    with pytest.raises(InputError, match=problem):
        checked(parse_flags([*needed, *flags]))


LENGTH = "def length(completions, **_):\n    return [len(str(c)) % 5 for c in completions]\n"


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("flags", "metric"),
    [
        pytest.param(
            ["--advantage-estimator=gdpo", "--policy-loss=dppo"], "loss", marks=pytest.mark.long
        ),
        slow(["--policy-loss=sapo", "--use-opsm"], "opsm_clipfrac"),
        slow([CENTRED, "--score-centering-top-k=5"], "listed_mass"),
        slow([CENTRED, PPO, "--rollout-top-k=9", "--train-backend=hf"], "listed_mass"),
    ],
)
def test_a_lagging_run_passes_the_audit_and_replays(run_flags, tmp_path, flags, metric):
    (tmp_path / "own.py").write_text(LENGTH)
    flags = [*run_flags, *flags, "--train-iters=3", "--custom-rm-path", f"{tmp_path}/own.py:length"]
    train(*flags, *into(tmp_path / "run"), "--update-weights-interval=2", "--audit-trail")
    status, report = audit("updates", tmp_path / "run")
    assert (status, report["useful_steps"]) == (0, [1, 2, 3])
    logged = read_metrics(tmp_path / "run")
    assert any(row[f"actor/{metric}"] for row in logged) and logged[1]["rollout/staleness/max"] == 1
    assert ("actor/importance_weight" in logged[0]) != ("--policy-loss=dppo" in flags)
    sample = load_rollouts(tmp_path / "run/0.pt")[0][0]
    assert sample.reward == sum(weight * score for weight, score in sample.reward_terms)

    recordings = tmp_path / "run/{rollout_id}.pt"
    train(*flags, "--load-debug-rollout-data", recordings, "--save", tmp_path / "replay")
    changed = differing_state(*(iteration(tmp_path / name, 3) for name in ("run", "replay")))
    assert not any("layers" in key for key in changed)
