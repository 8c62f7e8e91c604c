"""Agents and their server. Each row carries the function that its agent runs."""

import asyncio
import json
import re
import sys
import time

import cloudpickle
import pytest

from megatron_rl import Unscorable
from megatron_rl.episodes import keep_alive
from megatron_rl.episodes.server import MAX_REQUEST_BYTES
from megatron_rl.rewards.dialects import slime_sample
from megatron_rl.rewards.inputs import RewardInputBuilder
from tests.fixtures import episodes as code
from tests.fixtures.episodes import post
from tests.support.scripts import masked, observations
from tests.support.talkers import hermes

GO = [{"role": "user", "content": "Go."}]
ADD = {"name": "add", "description": "Adds.", "parameters": {"properties": {"a": {}, "b": {}}}}
TOOLS = [{"type": "function", "function": ADD}]


# The worker then need not import this file, and with it torch.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


def say(base_url, messages, **settings):
    status, reply = post(f"{base_url}/v1/chat/completions", {"messages": messages, **settings})
    assert status == 200, reply
    return reply["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def test_a_history_that_an_sdk_has_normalised_extends_the_episode(speaker, play):
    async def act(base_url, **_):
        turn = say(base_url, GO, tools=TOOLS)
        arguments = json.loads(turn["tool_calls"][0]["function"]["arguments"])
        function = {"name": "add", "arguments": json.dumps(arguments, sort_keys=True, indent=2)}
        back = {"role": "assistant", "tool_calls": [{"id": "mine", "function": function}]}
        result = {"role": "tool", "content": [{"type": "text", "text": "3"}]}
        answer = say(base_url, [*GO, back, result], tools=TOOLS)
        return {"reward": 0.5, "answer": answer["content"]}

    odd = ' <tool_call>{"arguments":{"b":2,"a":1},"name":"add"}</tool_call>'
    (sample,) = play(act, [odd, "Three."])
    assert speaker.text(masked(sample, 1)) == f"{odd}<|im_end|>Three.<|im_end|>"
    assert (sample.reward, observations(sample)) == (0.5, ["3"])
    assert sample.metadata["answer"] == "Three."


def test_a_summary_an_edit_and_a_branch_each_start_a_segment(speaker, play):
    async def act(base_url, **_):
        first = say(base_url, GO)
        say(base_url, [*GO, first, user("More.")])
        say(base_url, [*GO, first, user("Else.")])
        say(base_url, [*GO, first | {"content": "Edited."}, user("More.")])
        say(base_url, [user("Summary.")])
        return {"reward": 1}

    segments = play(act, ["one", "two", "three", "four", "five"])
    trained = [speaker.text(masked(s, 1)).replace("<|im_end|>", ".") for s in segments]
    assert trained == ["one.two.", "three.", "four.", "five."]  # No turn is trained on twice.
    assert [(s.index, s.segment, s.reward) for s in segments] == [(0, n, 1) for n in range(4)]
    trunk = segments[0].prompt_tokens + segments[0].response_tokens[:4]
    assert segments[1].prompt_tokens[: len(trunk)] == trunk
    assert len({request.seed for request in speaker.requests}) == 4


def test_limits_and_stops_of_a_request_hold_and_its_sampling_settings_do_not(speaker, play):
    async def act(base_url, request_kwargs, **_):
        messages, reasons = list(GO), []
        for asked in ({"max_tokens": 3}, {"max_completion_tokens": 2}, {"stop": "cd"}, {}):
            body = {"messages": messages, **request_kwargs, "temperature": 0.2, **asked}
            (choice,) = post(f"{base_url}/chat/completions", body)[1]["choices"]
            reasons.append([choice["message"]["content"], choice["finish_reason"]])
            messages += [choice["message"], user("On.")]
        return {"reasons": reasons}

    sample, after_the_stop = play(act, ["xycdef"] * 4)
    assert sample.metadata["reasons"] == [
        ["xyc", "length"],
        ["xy", "length"],
        ["xy", "stop"],
        ["xycdef", "stop"],
    ]
    assert speaker.text(masked(sample, 1)) == "xycxyxycd"
    assert "xycd" not in speaker.text(after_the_stop.prompt_tokens)  # The agent never got it.
    assert speaker.text(masked(sample, 0)).startswith("<|im_end|>\n<|im_start|>user\nOn.")
    assert len(speaker.notes) == 1 and "temperature 0.2" in speaker.notes[0]


def test_bad_requests_get_errors_in_openais_shape_and_the_episode_goes_on(play):
    async def act(base_url, **_):
        url = f"{base_url}/chat/completions"
        bodies = [b"{", [], {}, {"messages": [{"content": "x"}]}, {"messages": GO, "n": 2}]
        bodies += [{"messages": GO, "max_tokens": 0}, {"messages": GO, "tools": [3]}]
        answers = [post(url, body) for body in (*bodies, b" " * (MAX_REQUEST_BYTES + 1))]
        answers += [post(f"{base_url}x/chat/completions", {}), post(f"{base_url}/embeddings", {})]
        say(base_url, GO)
        return {"answers": answers}

    (sample,) = play(act, ["."])
    statuses, bodies = zip(*sample.metadata["answers"], strict=True)
    assert statuses == (400,) * 7 + (413, 404, 404) and sample.finish_reason == "stop"
    assert all(body["error"].keys() == {"message", "type", "param", "code"} for body in bodies)


def test_each_episode_has_its_own_url_on_loopback_which_dies_with_it(play):
    async def act(base_url, **_):
        say(base_url, GO)
        return {"url": base_url}

    urls = [sample.metadata["url"] for sample in play(act, ["."], ["."])]
    assert urls[0] != urls[1]
    assert all(re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]{32}", url) for url in urls)
    assert post(f"{urls[0]}/chat/completions", {"messages": GO})[0] == 404


def test_a_limit_truncates_an_agent_that_does_not_expect_it(speaker, play):
    async def act(base_url, **_):
        messages = list(GO)
        while True:
            messages += [say(base_url, messages), user("On.")]

    (sample,) = play(act, ["x"] * 9, max_turns=2)
    assert (sample.finish_reason, sum(sample.loss_mask)) == ("length", 4)
    assert sample.outcome == "truncated" and "--max-turns" in sample.failure


@pytest.mark.parametrize("grows", [False, True], ids=["same request", "with the error added"])
@pytest.mark.parametrize("limit", [{"max_turns": 1}, {"rollout_max_context_len": 150}], ids=str)
def test_an_agent_that_retries_a_limits_error_ends_as_truncated(play, grows, limit):
    async def act(base_url, **_):
        messages = [*GO, await asyncio.to_thread(say, base_url, GO), user("On. " * 50)]
        while True:
            await asyncio.to_thread(post, f"{base_url}/chat/completions", {"messages": messages})
            messages += [user("That failed.")] * grows

    (sample,) = play(act, ["x"], episode_timeout=60, **limit)
    assert (sample.outcome, sample.finish_reason) == ("truncated", "length")
    assert "kept asking" in sample.failure and sum(sample.loss_mask) == 2


@pytest.mark.slow
def test_so_does_one_that_pauses_between_its_tries(play):
    async def act(base_url, **_):
        while True:
            await asyncio.to_thread(post, f"{base_url}/chat/completions", {"messages": GO})
            await asyncio.sleep(2)

    (sample,) = play(act, ["x"], episode_timeout=60, max_turns=1)
    assert sample.outcome == "truncated" and "kept asking" in sample.failure


def test_an_agent_may_shorten_its_messages_until_they_fit(play):
    async def act(base_url, **_):
        for length in range(300, 0, -1):
            if post(f"{base_url}/chat/completions", {"messages": [user("x" * length)]})[0] == 200:
                return {"reward": 300 - length}

    (sample,) = play(act, [""], rollout_max_context_len=150)
    assert sample.failure is None and sample.reward > 100


def test_an_agent_may_say_that_a_fault_is_not_the_models(play):
    async def act(base_url, **_):
        async def sandbox():
            raise Unscorable("the sandbox is down")

        say(base_url, GO)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(sandbox())

    (sample,) = play(act, ["."])
    assert sample.outcome == "unscorable" and "the sandbox is down" in sample.failure


@pytest.mark.parametrize(("divisor", "ending"), [(1, ("stop", 1)), (0, ("failed", None))])
def test_a_limit_that_an_agent_has_got_past_is_forgotten(play, divisor, ending):
    async def act(base_url, **_):
        status, _ = post(f"{base_url}/chat/completions", {"messages": [user("long " * 99)]})
        say(base_url, GO)
        return {"reward": (status == 400) / divisor}

    (sample,) = play(act, ["."], rollout_max_context_len=200)
    assert (sample.finish_reason, sample.reward) == ending


def test_a_result_joins_miless_metadata_and_never_replaces_a_column(speaker, play):
    async def act(base_url, **_):
        return {"city": say(base_url, GO)["content"], "passed": True}

    (sample,) = play(act, ["5"], columns={"City": "4", "metadata": {"level": 1}})
    assert (sample.metadata["City"], "city" in sample.metadata) == ("4", False)
    assert "'city', which its row has too" in speaker.notes[0]
    seen = slime_sample(RewardInputBuilder(speaker.codec).build(speaker.episodes[0], "slime"))
    assert seen.metadata == {"level": 1, "city": "5", "passed": True}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "the agent failed: ZeroDivisionError"),
        ("wait", "stopped after 1 s (--episode-timeout)"),
        pytest.param("compute", "stopped after 1 s", marks=pytest.mark.slow),
        ("exit", "its process ended with status 3"),
        ("nan", "as its reward, the agent returned nan"),
        ("silent", "nothing was sampled"),
    ],
)
def test_an_agents_fault_fails_its_own_episode_alone(play, fault, cause):
    async def act(base_url, label, **_):
        own = fault if label == 0 else None
        if own != "silent":
            await asyncio.to_thread(say, base_url, GO)
        await asyncio.sleep(999 if own == "wait" else 0)
        code.misbehave(own)
        return {"reward": float("nan") if own == "nan" else 1}

    failed, other = play(act, ["."], ["."], episode_timeout=1)
    assert (failed.finish_reason, failed.reward) == ("failed", None)
    assert cause in failed.metadata["episode_failure"]
    assert (other.reward, sum(other.loss_mask)) == (1, 2)


def test_openais_client_streams_a_call_and_raises_its_own_error_at_a_limit(play):
    pytest.importorskip("openai")

    async def act(base_url, **_):
        import openai

        chat = openai.AsyncOpenAI(base_url=base_url, api_key="unused").chat.completions
        async with chat.stream(model="m", messages=GO, tools=TOOLS) as stream:
            (choice,) = (await stream.get_final_completion()).choices
        (call,) = choice.message.tool_calls
        try:
            await chat.create(model="m", messages=GO)
        except openai.BadRequestError as error:
            seen = [call.function.arguments, choice.finish_reason, error.code]
            return {"seen": seen, "message": error.message}

    (sample,) = play(act, [hermes("add", a=1, b=2)], max_turns=1)
    assert sample.metadata["seen"] == ['{"a": 1, "b": 2}', "tool_calls", "context_length_exceeded"]
    # LiteLLM and LangChain know the error by these words.
    assert "This model's maximum context length is 4096 tokens" in sample.metadata["message"]
    assert "context_length_exceeded" in sample.metadata["message"]


@pytest.mark.parametrize(
    ("streams", "silence"),
    [(False, 0.05), (True, 0.05), pytest.param(False, 60, marks=pytest.mark.slow)],
)
def test_a_turn_may_take_longer_than_an_sdk_waits(speaker, play, monkeypatch, streams, silence):
    pytest.importorskip("openai")

    async def act(base_url, **_):
        import openai

        client = openai.AsyncOpenAI(base_url=base_url, api_key="unused", timeout=1, max_retries=0)

        async def ask():
            try:
                reply = await client.chat.completions.create(model="m", messages=GO, stream=streams)
                if streams:
                    return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
                return reply.choices[0].message.content
            except openai.APIError as error:
                return type(error).__name__

        # The second waits behind the first, and is then one too many.
        return {"seen": sorted(await asyncio.gather(ask(), ask()))}

    say_now = speaker._say
    monkeypatch.setattr(speaker, "_say", lambda *given: time.sleep(1.6) or say_now(*given))
    monkeypatch.setattr(keep_alive, "SILENT_SECONDS", silence)
    (sample,) = play(act, ["Late."], max_turns=1)
    kept_alive = ["BadRequestError", "Late."]
    assert sample.metadata["seen"] == (kept_alive if silence < 1 else ["APITimeoutError"] * 2)
