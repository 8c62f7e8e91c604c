"""What each kind of reward function is shown of an episode."""

import pytest

from megatron_rl import Sample
from megatron_rl.config import RewardConfig
from megatron_rl.errors import RunError
from megatron_rl.rewards.inputs import GRADER, RewardInputBuilder
from megatron_rl.rewards.suite import RewardSuite
from tests.support.rewards import codec, score
from tests.support.scripts import Speaker, masked
from tests.support.talkers import hermes

SUM = hermes("add", a=1, b=2)


def shown(speaker, tools, script, dialect, **settings):
    speaker.play(tools, [script], **settings)
    return RewardInputBuilder(speaker.codec).build(speaker.episodes[0], dialect)


@pytest.mark.parametrize("dialect", [GRADER, "swift"])
def test_a_tools_result_is_never_taken_for_the_answer(speaker, tools, dialect):
    assert shown(speaker, tools, [SUM, "No idea."], dialect).response == "No idea."
    assert shown(speaker, tools, [SUM, SUM], dialect, max_turns=2).response == ""


@pytest.mark.parametrize("dialect", ["verl", "slime"])
def test_verl_and_slime_see_the_whole_text(speaker, tools, dialect):
    text = shown(speaker, tools, [SUM, "Three."], dialect).response
    assert text.startswith(SUM) and "tool\n3" in text and text.endswith("Three.")


def test_trl_sees_the_turns_as_messages(speaker, tools):
    seen = shown(speaker, tools, [SUM, "Three."], "trl")
    assert seen.asked == [{"role": "user", "content": "Go."}]
    assert [(m["role"], m["content"]) for m in seen.turns] == [
        ("assistant", ""),
        ("tool", "3"),
        ("assistant", "Three."),
    ]


@pytest.mark.parametrize("dialect", ["trl", "swift"])
def test_a_length_penalty_counts_no_observation(speaker, tools, dialect):
    seen = shown(speaker, tools, [SUM, "Three."], dialect)
    assert speaker.text(seen.token_ids) == f"{SUM}<|im_end|>Three.<|im_end|>"


@pytest.mark.parametrize("dialect", ["trl", "verl", "slime"])
def test_a_reward_sees_every_turn_where_the_template_starts_segments(talker, tools, dialect):
    speaker, script = Speaker(talker("qwen3")), [hermes("add", a=1, b=2), SUM, "Three."]
    row = Sample(prompt="Go.", metadata={"chat_template_kwargs": {"enable_thinking": False}})
    seen = shown(speaker, tools, script, dialect, rows=[row])
    assert len(speaker.episodes[0].later) == 2
    assert seen.asked == [{"role": "user", "content": "Go."}]
    assert [message["role"] for message in seen.turns if "loss" not in message] == [
        *["assistant", "tool"] * 2,
        "assistant",
    ]
    between = (
        "\n<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    assert speaker.text(seen.sample.response_tokens) == between.join(
        f"{t}<|im_end|>" for t in script
    )
    assert masked(seen.sample, 1) == seen.token_ids and seen.response.count('"add"') == 2


@pytest.mark.parametrize(
    "limits", [{"max_turns": 1}, {"max_new_tokens": 50}], ids=["broken", "cut"]
)
def test_a_number_in_a_call_that_never_ran_is_no_answer(speaker, tools, limits):
    call = '<tool_call>{"name": "add", "arguments": {"a": 18, "b": </tool_call>'
    assert shown(speaker, tools, [call], GRADER, **limits).response == ""


def test_a_column_that_an_agent_never_gives_is_named(tmp_path):
    (tmp_path / "own.py").write_text("def f(completions, answr): return [0] * len(completions)")
    config = RewardConfig(custom_rm_path=(f"{tmp_path}/own.py:f",))
    rewards = RewardSuite(config, {"custom_agent_function_path": "agent.py:f"}, codec())
    with pytest.raises(RunError, match="'answr', which neither the row nor the agent gave"):
        score(rewards, ["4"])
