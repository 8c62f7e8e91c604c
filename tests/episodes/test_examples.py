"""The examples' tool, environment and agent, as they stand in the repository."""

import re

import pytest

from megatron_rl import Episodes
from tests.support.paths import ROOT
from tests.support.scripts import observations
from tests.support.talkers import hermes

EXAMPLES = ROOT / "examples"


def test_the_calculator_computes_and_runs_no_code(speaker):
    asked = ["123 * 456", "-(1 + 2) / 4", "__import__('os').getpid()", "9 ** 9 ** 9", "1 / 0"]
    turn = "".join(hermes("calculator", expression=one) for one in asked)
    episodes = Episodes(tools=[f"{EXAMPLES}/calculator/tool.py:calculator"])
    (sample,) = speaker.play(episodes, [[turn, "."]])
    product, fraction, *errors = observations(sample)
    assert (product, fraction) == ("56088", "-0.75") and speaker.counts[0]["tool_errors"] == 3
    assert ["only numbers" in error for error in errors] == [True, True, False]


@pytest.mark.slow
def test_the_game_is_won_by_guessing_its_number(speaker):
    pytest.importorskip("textarena")
    episodes = Episodes(environment=f"{EXAMPLES}/guess_the_number/environment.py:Game")
    guesses = range(1, 21)
    played = speaker.play(episodes, [[hermes("guess", number=n), "."] for n in guesses])
    (won,) = [n for n, sample in zip(guesses, played, strict=True) if sample.reward == 1]
    hints = [re.search("higher|lower|over", observations(sample)[0])[0] for sample in played]
    assert hints == ["higher"] * (won - 1) + ["over"] + ["lower"] * (20 - won)
    assert sum(sample.reward for sample in played) == 1


@pytest.mark.slow
def test_the_agent_uses_its_mcp_tool(speaker):
    pytest.importorskip("mcp")
    episodes = Episodes(agent=f"{EXAMPLES}/mcp_agent/agent.py:solve")
    (sample,) = speaker.play(episodes, [[hermes("multiply", a=123, b=456), "It is 56088."]])
    assert observations(sample) == ["56088"] and sample.finish_reason == "stop"
    assert "Tool: multiply(a, b)" in speaker.text(sample.prompt_tokens) and not speaker.notes
