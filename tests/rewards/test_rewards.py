"""Users' reward functions: the four dialects, and every way to fail."""

import pytest

from megatron_rl import InputError
from megatron_rl.errors import RunError
from tests.support.backend import PP
from tests.support.rewards import FILE, ROW, score, suite
from tests.support.runs import read_metrics, refusal, train, try_train

MESSAGES = [{"role": "user", "content": "2+2"}]


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        ("trl_style", "trl"),
        ("trl_async", "trl"),
        ("compute_score", "verl"),
        ("slime_style", "slime"),
        ("SwiftStyle", "swift"),
    ],
)
def test_each_dialect_is_detected_and_called_its_own_way(name, dialect):
    rewards = suite(name)
    assert rewards.description == f"{name} ({dialect} dialect)"
    rewards.check_columns(set(ROW))
    for prompt in ("2+2", MESSAGES):
        assert score(rewards, ["4", "5", "4"], prompt)[0] == [1, 0, 1]


def test_the_flag_settles_a_function_that_fits_two_dialects():
    assert score(suite("either"), ["4"], MESSAGES)[0] == [0]
    assert score(suite("either", rm_dialect="swift"), ["4"], MESSAGES)[0] == [1]


def test_a_function_by_module_path():
    rewards = suite("tests.fixtures.rewards.either", rm_workers=3)
    assert score(rewards, ["4", "5"] * 4, group_size=1)[0] == [1, 0] * 4


def test_weighted_functions_each_have_a_metric_and_may_abstain():
    rewards, metrics, notes = score(
        suite("abstains", rm_type="exact", rm_weights=(2, -1)), ["4", "5"]
    )
    assert (rewards, notes) == ([2, -0.5], [])
    assert metrics == {"rewards/exact/mean": 0.5, "rewards/abstains/mean": 0.5}
    assert score(suite("abstains"), ["4", "5"])[0] == [None, 0.5]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ("loop", "stopped after 1 s"),
        ("alarm", "status -14"),
        ("exit", "status 3"),
        ("unknown", "raised KeyError: 'unknown' (rewards.py, line"),
        ("none", "returned None"),
        ("nan", "returned nan"),
        ("text", "returned '1'"),
    ],
)
def test_a_failure_costs_its_own_sample_the_failure_reward(response, cause):
    rewards = suite("does_as_told", rm_timeout=1, rm_type="exact")
    found, _, (note,) = score(rewards, ["fine", response, "guarded"])
    assert found == [1, 0, 1] and "1 of 3 samples" in note and cause in note


def test_a_wrong_length_costs_the_sample_at_fault():
    found, _, (note,) = score(suite("wrong_length"), ["short", "x", "x", "x"], group_size=2)
    assert found == [0, 1, 1, 1] and "0 rewards for 1 samples" in note
    with pytest.raises(RunError, match="no sample got a reward: wrong_length returned"):
        score(suite("wrong_length"), ["short", "short"])


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "no attribute 'absent'"), ("odd", "--rm-dialect")]
)
def test_a_function_that_cannot_be_used_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        suite(name)


def test_math():
    rewards = suite(rm_type="math")
    responses = [r"So it is $\boxed{0.5}$.", r"\boxed{\frac{2}{4}}", r"\boxed{2}", "no idea"]
    for label in (r"\frac{1}{2}", "$1/2$", 0.5, r"Halve it: $\boxed{\tfrac12}$"):
        assert score(rewards, responses, label=label)[0] == [1, 1, 0, 0]


@pytest.mark.megatron
def test_each_sample_is_scored_once_not_once_a_rank(run_flags, tmp_path):
    flags = [*run_flags, "--custom-rm-path", f"{FILE}:counts_calls", PP, 2, "--save", tmp_path]
    output = train(*flags, ranks=2, env={"CALLS": str(tmp_path / "calls")}).output
    assert "Traceback" not in output
    assert (tmp_path / "calls").read_text() == "x" * 16
    assert "exact + counts_calls (verl dialect)" in output
    for row in read_metrics(tmp_path):
        parts = row["rollout/rewards/exact/mean"] + row["rollout/rewards/counts_calls/mean"]
        assert row["rollout/reward/mean"] == parts


def test_a_missing_column_is_named_before_the_model_loads(run_flags):
    message = refusal(*run_flags, "--custom-rm-path", f"{FILE}:needs_tests")
    assert "prompts.jsonl: the reward needs_tests needs the column 'unit_tests'" in message
    assert "model:" not in message


def test_a_step_where_all_fail_stops_every_rank_with_the_cause(run_flags):
    outcome = try_train(*run_flags, "--custom-rm-path", f"{FILE}:does_as_told", ranks=2)
    assert outcome.statuses == [1, 1] and all("KeyError" in text for text in outcome.outputs)
