"""Real SDKs, with their default API and only the URL changed."""

import sys
from importlib.util import find_spec

import cloudpickle
import pytest
import torch

from megatron_rl import Episodes, Sample, SamplingParams
from megatron_rl.samples import make_groups
from tests.support import reference
from tests.support.backend import open_backend
from tests.support.paths import FIXTURES
from tests.support.ranks import on_ranks
from tests.support.scripts import Speaker, masked, observations
from tests.support.talkers import hermes, save_talker

AGENT = f"{FIXTURES / 'sdks.py'}:guarded"
# Each one's module, and how it tells of a full context.
SDKS = {
    "openai_agents": ("agents", "context_length_exceeded"),
    "pydantic_ai": ("pydantic_ai", "ModelContextWindowExceededError"),
    "langgraph": ("langchain", "ContextOverflowError"),
    "smolagents": ("smolagents", "context_length_exceeded"),
    "litellm": ("litellm", "ContextWindowExceededError"),
    "anthropic": ("anthropic", "BadRequestError"),
}
LONG = {"max_position_embeddings": 16384}  # For smolagents' system prompt, at a token a byte.
THOUGHT = "<think>\nHm.\n</think>\n\n"

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not all(find_spec(m) for m, _ in SDKS.values()), reason="needs .[sdks]"),
]
cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    speaker = Speaker(save_talker(tmp_path_factory.mktemp("qwen3"), "qwen3", changes=LONG))
    episodes = Episodes(agent=AGENT)

    def run(script, prompt="Go.", context=None, **metadata):
        rows = [Sample(prompt=prompt, metadata=metadata)]
        segments = speaker.play(episodes, [script], rows=rows, rollout_max_context_len=context)
        return segments, speaker.text([token for one in segments for token in masked(one, 1)])

    yield run
    episodes.close()


@pytest.mark.parametrize("sdk", sorted(SDKS.keys() - {"smolagents"}))
def test_thinking_words_and_two_calls_come_back_as_one_sequence(play, sdk):
    calls = "\n".join(
        [f"{THOUGHT}Both.", hermes("add", "\n", a=1, b=2), hermes("add", "\n", a=3, b=4)]
    )
    segments, trained = play([calls, "Ten."], sdk=sdk)
    last = segments[-1]
    assert (last.metadata["errors"], last.metadata["refused"]) == ([], [])
    assert (observations(last), last.metadata.get("answer", "Ten.")) == (["3", "7"], "Ten.")
    assert trained == f"{calls}<|im_end|>Ten.<|im_end|>"
    # LangChain drops the thinking, as it does from any server's chat completions.
    assert len(segments) == 1 + (sdk == "langgraph")


def test_smolagents_gets_the_calls_that_it_requires_and_its_answer_is_kept(play):
    rests = ['add", "arguments": {"a": 1, "b": 2}}', 'final_answer", "arguments": {"answer": 3}}']
    segments, trained = play([f"{rest}\n</tool_call>" for rest in rests], sdk="smolagents")
    assert trained == "".join(f"{rest}\n</tool_call><|im_end|>" for rest in rests)
    assert segments[-1].messages[-2]["content"] == "Observation:\n3"
    assert {key: segments[0].metadata[key] for key in ("answer", "errors", "refused")} == {
        "answer": 3,
        "errors": [],
        "refused": [],
    }


@pytest.mark.parametrize("sdk", SDKS)
def test_each_knows_a_full_context(play, sdk):
    script = ['add", "arguments": {}}' if sdk == "smolagents" else hermes("add", a=10**400, b=1)]
    first = len(play(script[:1] + ["."] * 9, sdk=sdk)[0][0].prompt_tokens)
    segments, _ = play(script, context=first + len(script[0]) + 9, sdk=sdk)
    errors = segments[0].metadata["errors"]
    assert SDKS[sdk][1] in errors and segments[0].finish_reason == "length"
    assert ("prompt is too long" in str(errors)) == (sdk == "anthropic")


async def streams_openai_agents(base_url, prompt):
    import agents
    from agent_sdks import add

    provider = agents.OpenAIProvider(base_url=base_url, api_key="unused")
    config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
    agent = agents.Agent("adder", model="policy", tools=[agents.function_tool(add)])
    result = agents.Runner.run_streamed(agent, prompt, run_config=config)
    async for _ in result.stream_events():
        pass
    return {"answer": result.final_output}


async def streams_pydantic_ai(base_url, prompt):
    from agent_sdks import add
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIResponsesModel("policy", provider=OpenAIProvider(base_url, "unused"))
    async with Agent(model, tools=[add]).run_stream(prompt) as result:
        return {"answer": await result.get_output()}


async def streams_anthropic(base_url, prompt):
    import anthropic
    from agent_sdks import add

    @anthropic.beta_async_tool(name="add")
    async def tool(a: int, b: int) -> str:
        return str(add(a, b))

    runner = anthropic.AsyncAnthropic(
        base_url=base_url, api_key="unused"
    ).beta.messages.tool_runner(
        model="policy",
        max_tokens=999,
        messages=[{"role": "user", "content": prompt}],
        tools=[tool],
        stream=True,
    )
    return {"answer": (await runner.until_done()).content[-1].text}


@pytest.mark.parametrize("act", [streams_openai_agents, streams_pydantic_ai, streams_anthropic])
def test_a_streamed_episode_is_the_same(play, act):
    script = [THOUGHT + hermes("add", "\n", a=1, b=2), f"{THOUGHT}Three."]
    segments, trained = play(script, act=act)
    assert (segments[0].metadata["errors"], segments[0].metadata["answer"]) == ([], "Three.")
    assert len(segments) == 1 and observations(segments[0]) == ["3"]
    assert trained == "".join(f"{turn}<|im_end|>" for turn in script)


def test_dspy_asks_the_model_each_time(speaker, tmp_path, monkeypatch):
    pytest.importorskip("dspy")
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "cache"))
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    (tmp_path / "agent.py").write_text(
        "import dspy\n"
        "def act(base_url, prompt):\n"
        "    model = dspy.LM('openai/policy', api_base=base_url, api_key='unused')\n"
        "    return {'answer': model(prompt)[0]}\n"
    )
    episodes = Episodes(agent=f"{tmp_path}/agent.py:act")
    rows = [Sample(prompt="Go.")]
    samples = [speaker.play(episodes, [[turn]], rows=rows)[0] for turn in ("One.", "Two.")]
    episodes.close()
    assert [sample.metadata["answer"] for sample in samples] == ["One.", "Two."]


def test_the_guard_sees_any_other_address(speaker):
    async def act(base_url, prompt):
        import socket
        import urllib.request

        urllib.request.urlopen(f"{base_url}/responses", b'{"input": "Go."}')
        with socket.create_server(("127.0.0.1", 0)) as own:
            socket.create_connection(own.getsockname())

    episodes = Episodes(agent=AGENT)
    (sample,) = speaker.play(episodes, [["."]], rows=[Sample(prompt="Go.", metadata={"act": act})])
    episodes.close()
    assert sample.metadata["refused"] == ["127.0.0.1"]


def sampled_by(folder, sdks):
    with open_backend(folder, "--fp32") as (backend, _):
        backend.sync_weights(0)
        prompts = make_groups([Sample(prompt="Go.", metadata={"sdk": sdk}) for sdk in sdks], 8)
        sampling = SamplingParams(max_new_tokens=12, seed=3)
        return backend.run_episodes(prompts, sampling, Episodes(agent=AGENT, max_turns=2))


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("form", "sdks"),
    [("qwen2_5", sorted(SDKS.keys() - {"smolagents"})), ("opened", ["smolagents"])],
)
def test_log_probs_match_transformers(tmp_path, form, sdks):
    folder = save_talker(tmp_path, form, changes=LONG)
    segments, model = on_ranks(1, sampled_by, folder, sdks), reference.load(folder)
    used_its_tool = set()
    for sample in segments:
        gaps = reference.log_probs(model, sample) - torch.tensor(sample.rollout_log_probs)
        assert gaps[torch.tensor(sample.loss_mask).bool()].abs().max() < 1e-4
        assert sample.metadata["refused"] == []
        if sample.messages[-2]["content"].removeprefix("Observation:\n") in ("3", "34"):
            used_its_tool.add(sample.metadata["sdk"])
    assert used_its_tool == set(sdks)
