"""Every attempt counts: what becomes of a sample that got no score."""

import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from statistics import fmean

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from megatron_rl import Sample, load_rollouts
from megatron_rl.config import Config, LossConfig, SamplingConfig
from megatron_rl.errors import RunError
from megatron_rl.record import EpisodeResult
from megatron_rl.rewards.scores import Score
from megatron_rl.rewards.suite import Reward
from tests.support.audits import audit
from tests.support.checkpoints import into
from tests.support.rewards import FILE, episode, samples_of, score, scored_by, scorer_of, suite
from tests.support.runs import read_lines, read_metrics, train
from tests.support.steps import build_experiences

ERROR, LIMIT = Score(failure="raised"), Score(failure="was stopped", fault="limit")
AWAY, ABSTAINS = Score(failure="is away", fault="unscorable"), Score()
SCORES = st.integers(-3, 3).map(float).map(Score) | st.sampled_from([ERROR, LIMIT, AWAY, ABSTAINS])
GROUPS = st.lists(st.lists(SCORES, min_size=1, max_size=4), min_size=1, max_size=4)


def settle(groups, **settings):
    """Each sample's label is the score that it is to get."""
    labelled = [(number, one) for number, group in enumerate(groups) for one in group]
    samples = [Sample(label=one, index=n, group_index=g) for n, (g, one) in enumerate(labelled)]
    reward = Reward("f", 1, lambda groups, _: [s.info.label for group in groups for s in group])
    return scored_by(scorer_of([reward], lambda _: None, **settings), samples)


@given(GROUPS)
def test_a_failure_never_does_better_than_a_scored_sample_of_its_group(groups):
    scores = [one.reward for group in groups for one in group if one.reward is not None]
    assume(scores)
    for sample in settle(groups)[0]:
        own = [one.reward for one in groups[sample.group_index] if one.reward is not None]
        if sample.label in (ERROR, LIMIT):
            assert (sample.outcome, sample.reward) == ("failed", min(0, *(own or scores)))
        elif sample.label in (AWAY, ABSTAINS):
            assert (sample.outcome, sample.reward) == ("unscorable", None)
        else:
            assert (sample.outcome, sample.reward) == ("scored", sample.label.reward)


@given(GROUPS)
def test_an_evaluation_counts_every_attempt_at_the_given_reward(groups):
    given = [one.reward for group in groups for one in group]
    assume(set(given) != {None})
    samples, means = settle(groups, failure_reward=-7, counts_unscorable=True)
    assert [sample.reward for sample in samples] == [-7 if r is None else r for r in given]
    by_default, _ = settle(groups, counts_unscorable=True)
    assert means["rewards/f/mean"] == fmean(sample.reward for sample in by_default)


def test_a_failure_counts_in_a_share_and_makes_up_no_measure():
    scored = [Score(1, details={"right": 1, "error": error}) for error in (2, 4)]
    means = settle([[*scored, ERROR, LIMIT]])[1]
    assert (means["rewards/f/right/mean"], means["rewards/f/error/mean"]) == (0.5, 3)


@given(GROUPS, st.randoms(), st.sampled_from(["grpo", "ppo"]))
def test_the_length_penalty_never_lifts_a_failure_above_its_rivals(groups, random, estimator):
    assume(any(one.reward is not None for group in groups for one in group))
    samples = [
        replace(sample, prompt_tokens=(1,), response_tokens=(1,) * random.randint(1, 8))
        for sample in settle(groups)[0]
    ]
    loss = LossConfig(overlong_buffer_len=6, advantage_estimator=estimator)
    config = Config(sampling=SamplingConfig(rollout_max_response_len=8), loss=loss)
    trained, _ = build_experiences(samples, config)
    scored = {one.sample.group_index for one in trained if not one.sample.failure}
    for one, other in product(trained, trained):
        has_only_the_critic = estimator == "ppo" and one.sample.group_index not in scored
        is_rival = has_only_the_critic or one.sample.group_index == other.sample.group_index
        if one.sample.failure and is_rival:
            assert one.advantage <= other.advantage


@pytest.mark.parametrize("scores", [[ERROR], [AWAY], [ABSTAINS], [LIMIT, ERROR]])
def test_a_step_without_a_score_stops_the_run(scores):
    with pytest.raises(RunError, match="no sample got a reward"):
        settle([scores])


@pytest.mark.parametrize("scores", [[LIMIT], [LIMIT, LIMIT, ERROR]])
def test_unless_limits_are_the_cause(scores):
    assert {sample.reward for sample in settle([scores])[0]} == {0}


def test_a_truncated_episode_that_nothing_scores_is_not_left_out():
    cut, ended = (episode(finish_reason=reason) for reason in ("length", "stop"))
    episodes = [cut, ended, replace(ended, episode=EpisodeResult(reward=-1))]
    own = Reward("f", 1, lambda groups, _: [Score(e.episode.reward) for g in groups for e in g])
    found = [(s.outcome, s.reward) for s in scored_by(scorer_of([own]), episodes)[0]]
    assert found == [("truncated", -1), ("unscorable", None), ("scored", -1)]


@pytest.mark.parametrize("function", ["reads_a_number", "reads_numbers"])
def test_19_unreadable_answers_of_32_make_the_mean_13_in_32(function):
    responses = ["1" if place * 13 % 32 < 13 else f"unreadable {place}" for place in range(32)]
    rewards, metrics, (note,) = score(suite(function), responses, group_size=8)
    assert rewards == [float(text == "1") for text in responses] and "19 of 32" in note
    assert set(metrics.values()) == {13 / 32}


def test_a_groups_other_samples_are_still_compared_with_each_other():
    assert score(suite("ranks_numbers"), ["30", "x", "10", "20"])[0] == [3, 0, 1, 2]


@pytest.mark.parametrize("function", ["reads_a_number", "reads_numbers"])
def test_only_an_unscorable_sample_is_left_out(function):
    assert score(suite(function), ["-2", "?", "x", "3"])[0] == [-2, None, -2, 3]


def test_a_server_that_cannot_be_reached_is_not_the_models_fault():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(next((s for s in (503, 400) if str(s).encode() in body), 200))
            self.end_headers()
            self.wfile.write(b"1")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/?key=SECRET"
        rewards = suite(rm_type="remote_rm", rm_url=url, rm_timeout=2)
        samples, _ = scored_by(scorer_of(rewards.rewards), samples_of(["fine", "503", "400"]))
        server.shutdown()
    assert [sample.outcome for sample in samples] == ["scored", "unscorable", "failed"]
    with pytest.raises(RunError, match="Unscorable: --rm-url cannot be reached") as stop:
        score(rewards, ["fine"])
    assert "SECRET" not in f"{stop.value} {samples}"


@pytest.mark.megatron
def test_every_place_that_shows_a_mean_counts_the_failures(run_flags, prompt_file, tmp_path):
    flags = [flag for flag in run_flags if flag not in ("--rm-type", "exact")]
    flags += ["--custom-rm-path", f"{FILE}:chokes_on_some", "--train-iters=3", "--audit-trail"]
    flags += ["--eval-prompt-data", "held", prompt_file, "--n-samples-per-eval-prompt=4"]
    output = train(*flags, "--eval-temperature=1", *into(tmp_path)).output
    rows = read_metrics(tmp_path)

    def failed(name):
        return sum(sum(s.response.encode()) % 2 == 0 for s in load_rollouts(tmp_path / name)[0])

    count = failed("eval_0.pt")
    assert 0 < count < 24 and rows[0]["eval/held/reward/mean@4"] == (24 - count) / 24
    assert f"{1 - count / 24:.2f} before training ({count} failed)" in output
    assert f"reward/mean@4 {1 - count / 24:.3f} ({count} failed)" in output
    for step, row in enumerate(rows[1:]):
        count = failed(f"{step}.pt")
        assert row["experience_pipeline/reward_failures"] == count
        assert row["rollout/reward/mean"] == 1 - count / 8 and row["actor/grad_norm"] > 0
        assert f"reward {1 - count / 8:.3f}  failed {count / 8:.1%}" in output
    shown = read_lines(tmp_path / "samples.jsonl")
    assert {(s["outcome"] == "failed", s["reward"]) for s in shown} == {(True, 0), (False, 1)}
    assert all(
        s["advantage"] <= 0 and "ZeroDivision" in s["failure"] for s in shown if s["failure"]
    )
    assert audit("updates", tmp_path)[0] == 0


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("function", "has_teacher"),
    [
        ("chokes_on_some", True),
        pytest.param("is_away_for_some", True, marks=pytest.mark.slow),
        pytest.param("is_away_for_some", False, marks=pytest.mark.slow),
    ],
)
def test_a_teacher_alone_trains_every_sample(run_flags, tiny, tmp_path, function, has_teacher):
    flags = [*run_flags, "--custom-rm-path", f"{FILE}:{function}", "--train-iters=1"]
    flags += ["--opd-teacher-load", tiny("qwen3"), "--opd-teacher-only"] * has_teacher
    train(*flags, "--save", tmp_path)
    (row,) = read_metrics(tmp_path)
    lacking = 8 * (row["rollout/failed_ratio"] + row["rollout/unscored_ratio"])
    assert lacking and row["experience_pipeline/unscored"] == (0 if has_teacher else lacking)
    assert row["experience_pipeline/experience_count"] == 8 - row["experience_pipeline/unscored"]
