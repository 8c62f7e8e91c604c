"""`vllm serve` gives an export's model the prompt tokens that it was trained on."""

import json
import re
import shutil
import sys
from copy import deepcopy
from datetime import datetime
from itertools import pairwise

import cloudpickle
import pytest
from transformers.utils import get_json_schema

from megatron_rl import Episodes, Sample, load_rollouts
from megatron_rl.models import tool_use
from tests.fixtures import episodes as code
from tests.fixtures.episodes import post
from tests.support.paths import FIXTURES
from tests.support.runs import train
from tests.support.scripts import Speaker
from tests.support.talkers import template_of
from tests.support.templates import NAMES
from tests.vllm.serving import Refused, manuals_flags, served

pytestmark = pytest.mark.vllm

DAY = datetime(2024, 7, 26)  # A run's date, which vLLM would take from the clock.
BASES_TEMPLATE = "{{ messages[-1].content }}"
TYPED = list(map(get_json_schema, code.TOOLS))
_ADD = TYPED[0]["function"]
# As SDKs and people write them: in any order, with `strict`, and with keys of their own.
ODD = [
    {"function": dict(reversed(_ADD.items())) | {"strict": True}, "type": "function", "id": 1},
    {"type": "function", "function": TYPED[1]["function"] | {"description": "Répète <b> & 'c'."}},
]
BARE = [{"type": "function", "function": {key: _ADD[key] for key in ("name", "parameters")}}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(number, name, content):
    return said("tool", content, tool_call_id=f"call{number:05}", name=name)


ASK, ADD, ECHO = said("user", "Add."), call(1, "add", b=2, a=1), call(2, "echo", text='é "x"\n')
CALLED = [ASK, said("assistant", None, tool_calls=[ADD]), result(1, "add", "3")]
REQUESTS = {
    "a question": {"messages": [ASK]},
    "a call": {"messages": [said("system", "Be brief."), *CALLED]},
    "odd schemas": {"messages": CALLED, "tools": ODD},
    "no description": {"messages": CALLED, "tools": BARE},
    "two calls": {
        "messages": [
            ASK,
            said("assistant", "Both.", tool_calls=[ADD, ECHO]),
            *(result(1, "add", "3"), result(2, "echo", '{"é": 1}')),
        ]
    },
    "thinking": {"messages": [ASK, CALLED[1] | {"reasoning_content": "Hm."}, CALLED[2]]},
    "no thinking": {"messages": CALLED, "chat_template_kwargs": {"enable_thinking": False}},
    "a second question": {
        "messages": [*CALLED, said("assistant", "Three.", reasoning_content="So."), ASK]
    },
    "a developer": {"messages": [said("developer", "Be brief."), *CALLED]},
    "a part": {"messages": [said("user", [{"type": "text", "text": "Add."}]), *CALLED[1:]]},
}


@pytest.fixture(scope="module")
def run(talker, prompt_file, tmp_path_factory):
    """The base has no template with tools, so the server can have that only from the export."""
    folder = tmp_path_factory.mktemp("run")
    base = shutil.copytree(talker("qwen2_5"), folder / "base")
    (base / "chat_template.jinja").write_text(BASES_TEMPLATE)
    (folder / "own.jinja").write_text(template_of("qwen2_5"))
    train(
        *("--hf-checkpoint", base, "--chat-template", folder / "own.jinja", "--fp32"),
        *("--prompt-data", prompt_file, "--rm-type=exact", "--max-turns=4"),
        *("--tools", f"{FIXTURES}/episodes.py:TOOLS", "--rollout-max-response-len=14"),
        *("--train-iters=1", "--grpo-prompts-per-step=2", "--grpo-group-size=4"),
        *("--save-hf", folder / "model", "--save-debug-rollout-data", folder / "{rollout_id}.pt"),
    )
    return folder


@pytest.fixture(scope="module")
def theirs(run):
    """Returns the prompt tokens of vLLM's answer to a request."""

    def prompt(body):
        body = {"tools": TYPED, "max_tokens": 1, "return_token_ids": True} | body
        return server.ask("/v1/chat/completions", body)["prompt_token_ids"]

    flags = [*manuals_flags("models.md"), "--trust-request-chat-template"]
    with served(run, "model", *flags) as server:
        yield prompt


@pytest.fixture(scope="module")
def agent():
    # The worker then need not import this file, and with it torch.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    episodes = Episodes(agent=code.obedient)
    yield episodes
    episodes.close()


def ours(speaker, agent, body):
    """Returns the prompt tokens that our endpoint gives the generator, or None if it refuses."""
    body = {"tools": TYPED} | body

    async def act(base_url, **_):
        post(f"{base_url}/v1/chat/completions", body)
        return {"reward": 0}

    speaker.play(agent, [["a"]], rows=[Sample(prompt="Go.", metadata={"act": act})])
    return list(speaker.requests[0].tokens) if speaker.requests else None


def as_sent(message):
    message = deepcopy(message)
    for own in message.get("tool_calls", ()):
        own["function"]["arguments"] = json.dumps(own["function"]["arguments"])
    return message


def test_each_turn_of_an_episode_had_the_prompt_that_vllm_gives(run, theirs):
    samples = load_rollouts(run / "0.pt")[0]
    assert any([m["role"] for m in s.messages].count("tool") > 2 for s in samples)
    for sample in samples:
        tokens, messages = [*sample.prompt_tokens, *sample.response_tokens], sample.messages
        marks = enumerate(pairwise([0, *sample.loss_mask]), len(sample.prompt_tokens))
        starts = [place for place, pair in marks if pair == (0, 1)]
        turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        for start, turn in zip(starts, turns, strict=True):
            body = {"messages": list(map(as_sent, messages[:turn]))}
            assert tokens[:start] == theirs(body)
    # As if the export had kept its base's template.
    assert tokens[:start] != theirs(body | {"chat_template": BASES_TEMPLATE})


@pytest.fixture
def compare(run, theirs, agent, tmp_path):
    """Returns, for each request that we answer under a template, whether vLLM's prompt is ours."""
    shutil.copytree(run / "model", tmp_path, dirs_exist_ok=True)

    def under(name):
        template = template_of(name)
        (tmp_path / "chat_template.jinja").write_text(template, encoding="utf-8")
        dated = re.sub(r"strftime_now\((.*?)\)", lambda call: DAY.strftime(call[1]), template)
        speaker, found = Speaker(tmp_path), {}
        for case, body in REQUESTS.items():
            if own := ours(speaker, agent, body):
                try:
                    found[case] = own == theirs(body | {"chat_template": dated})
                except Refused:
                    found[case] = False
        return found

    return under


def test_an_agents_request_has_the_prompt_that_vllm_gives(compare):
    for name in ("qwen3", "qwen3_coder", "glm4moe", "gemma4"):
        assert compare(name) == dict.fromkeys(REQUESTS, True), name


def test_a_schema_that_is_printed_as_it_was_given_is_caught(compare, monkeypatch):
    monkeypatch.setattr(tool_use, "_as_served", lambda tool: tool)
    assert compare("qwen3") == dict.fromkeys(REQUESTS, False)


@pytest.mark.slow
def test_only_the_templates_that_the_manual_warns_of_give_another_prompt(compare):
    found = {name: compare(name) for name in NAMES if not name.endswith("_training")}
    assert sum(len(cases) == len(REQUESTS) for cases in found.values()) > len(found) / 2
    differing = {name for name, cases in found.items() if not all(cases.values())}
    assert differing == {name for name in found if name.startswith(("deepseekv3", "deepseek_r1"))}
