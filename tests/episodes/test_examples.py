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
    speaker.play(episodes, [[hermes("calculator", expression="1 +"), "."]])
    assert "(tool.py, line " in speaker.notes[0]  # And not the line in `ast` that raised.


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


@pytest.mark.slow
def test_the_examples_of_the_docs(speaker, tmp_path):
    page = (ROOT / "docs" / "episodes.md").read_text(encoding="utf-8")
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)

    def play(turns, **code):
        row = {"target": 3} if "environment" in code else {"prompt": "Go.", "label": 4}
        return speaker.play(Episodes(**code), [turns], rows=[row])[0]

    calls = hermes("population", city="Oslo") + hermes("population", city="Rome") + hermes("size")
    people, *errors = observations(play([calls, "."], tools=[f"{tmp_path}/my_tools.py:population"]))
    assert people == "717710" and all(f"`{error}`" in page for error in errors)
    counter = f"{tmp_path}/my_environment.py:Counter"
    rewards = [play([hermes("add", step=n), "."], environment=counter).reward for n in (2, 3)]
    assert rewards == [0, 1]
    agent = f"{tmp_path}/my_agent.py:think_twice"
    assert [play(turns, agent=agent).reward for turns in ("45", "54")] == [0, 1]
