"""Environments: their state, their rewards and their failures."""

import pytest

from megatron_rl import Sample
from tests.support.scripts import observations
from tests.support.talkers import hermes

SUM = hermes("add", a=1, b=2)


def rows(*metadata):
    return [Sample(prompt="Go.", metadata=one) for one in metadata]


def test_each_episode_has_its_own_state_prompt_and_reward(speaker, environment):
    scripts = [[SUM + SUM, "."], [SUM, "."]]
    first, second = speaker.play(environment, scripts, rows=rows({"start": 10}, {}))
    assert (observations(first), first.reward) == (["13", "16"], 16)
    assert (observations(second), second.reward) == (["3"], 3)
    assert "user\nGo. From 10.<|im_end|>" in speaker.text(first.prompt_tokens)


def test_a_group_shares_its_seed(speaker, environment):
    groups = [Sample(prompt="Go.", group_index=group) for group in (0, 0, 1)]
    played = speaker.play(environment, [[hermes("echo", text="seed"), "."]] * 3, rows=groups)
    a, b, c = map(observations, played)
    assert a == b != c


def test_the_last_turns_calls_count_unless_a_limit_has_cut_them(speaker, environment):
    (last,) = speaker.play(environment, [[SUM, SUM]], max_turns=2)
    (cut,) = speaker.play(environment, [[SUM]], max_new_tokens=1)  # It lacks only its EOS.
    assert (last.reward, observations(last), cut.reward) == (6, ["3"], 0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("reset", "reset() failed: ValueError: no such level"),
        ("raise", "get_reward() failed: ZeroDivisionError"),
        ("sleep", "stopped after 1 s (--episode-timeout)"),
        ("nan", "get_reward() returned nan"),
        ("text", "get_reward() returned 'good'"),
    ],
)
def test_a_failed_episode_says_why(speaker, environment, fault, cause):
    both = rows({"fault": fault}, {})
    failed, other = speaker.play(environment, [[SUM, "."]] * 2, rows=both, episode_timeout=1)
    assert (failed.finish_reason, failed.reward, other.reward) == ("failed", None, 3)
    assert cause in failed.metadata["episode_failure"] == failed.failure
    assert (failed.outcome, other.outcome) == ("failed", "scored")


@pytest.mark.parametrize(
    ("fault", "turn"), [("unscorable", "."), (None, hermes("echo", text="unscorable"))]
)
def test_an_environment_may_say_that_a_fault_is_not_the_models(speaker, environment, fault, turn):
    (sample,) = speaker.play(environment, [[turn, "."]], rows=rows({"fault": fault}))
    assert sample.outcome == "unscorable" and "the judge is away" in sample.failure


def test_no_reward_is_not_a_reward_of_0(speaker, environment):
    (sample,) = speaker.play(environment, [["."]], rows=rows({"fault": "none"}))
    assert (sample.finish_reason, sample.reward) == ("stop", None)


def test_an_environment_outlives_its_worker_if_it_repeats_itself(speaker, environment):
    script = [SUM, hermes("echo", text="exit"), SUM, "."]
    kept, lost = speaker.play(environment, [script] * 2, rows=rows({}, {"fault": "random"}))
    assert kept.reward == 6 and "its process ended" in observations(kept)[1]
    assert lost.reward is None and "did not give the same" in lost.metadata["episode_failure"]


def test_a_row_is_read_as_in_a_run(speaker, environment):
    rows = [{"start": 7, "answer": 4, "tools_kwargs": {"add": {}}}]
    (sample,) = speaker.play(environment, [["."]], rows=rows)
    assert (sample.messages[0]["content"], sample.metadata) == (" From 7.", rows[0])
