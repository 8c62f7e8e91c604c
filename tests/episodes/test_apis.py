"""The Responses and Messages APIs, tool choices, and an agent's own answer."""

import json
import sys
import urllib.request

import cloudpickle
import pytest

from megatron_rl import InputError
from megatron_rl.rewards.inputs import GRADER, RewardInputBuilder
from tests.fixtures.episodes import post
from tests.support.scripts import Speaker, masked, observations
from tests.support.talkers import hermes

cloudpickle.register_pickle_by_value(sys.modules[__name__])

GO = [{"role": "user", "content": "Go."}]
SCHEMA = {"type": "object", "properties": {"a": {}, "b": {}}}
NAMED = [{"name": name, "description": "."} for name in ("add", "sub")]
FUNCTIONS = [one | {"parameters": SCHEMA} for one in NAMED]
BODIES = {
    "chat/completions": {
        "messages": GO,
        "tools": [{"type": "function", "function": f} for f in FUNCTIONS],
    },
    "responses": {"input": GO, "tools": [{"type": "function", **one} for one in FUNCTIONS]},
    "messages": {"messages": GO, "tools": [one | {"input_schema": SCHEMA} for one in NAMED]},
}
CALL = hermes("add", a=1, b=2)
SCRIPT = [f"<think>\nHm.\n</think>\n\nAdding.\n{hermes('add', chr(10), a=1, b=2)}", "Three."]


@pytest.fixture(scope="module")
def thinker(talker):
    return Speaker(talker("qwen3"))


def ask(base_url, api, **body):
    status, answer = post(f"{base_url}/v1/{api}", BODIES[api] | body)
    assert status == 200, answer
    return answer


def seen(speaker, dialect):
    return RewardInputBuilder(speaker.codec).build(speaker.episodes[0], dialect).response


async def by_chat(base_url, **_):
    system = [{"role": "system", "content": "Add."}]
    turn = ask(base_url, "chat/completions", messages=system + GO)["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "3"}
    ask(base_url, "chat/completions", messages=[*system, *GO, turn, result])


def by_responses(history):
    async def act(base_url, **_):
        first = ask(base_url, "responses", input="Go.", instructions="Add.")
        call = first["output"][-1]["call_id"]
        result = {"type": "function_call_output", "call_id": call, "output": "3"}
        body = history(first)
        ask(
            base_url, "responses", instructions="Add.", **body | {"input": [*body["input"], result]}
        )

    return act


async def by_messages(base_url, **_):
    system = [{"type": "text", "text": "Add."}]
    blocks = ask(base_url, "messages", system=system)["content"]
    result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "3"}
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    ask(base_url, "messages", system="Add.", messages=GO + turns)


async def by_a_thread(base_url, **_):
    first = ask(base_url, "messages", system="Add.", thread={"type": "create"})
    result = {"type": "tool_result", "tool_use_id": first["content"][-1]["id"], "content": "3"}
    thread = {"type": "continue", "previous_message_id": first["id"]}
    new = [{"role": "user", "content": [result]}]
    ask(base_url, "messages", messages=new, tools=None, thread=thread)


WAYS = {
    "thread": by_a_thread,
    "items": by_responses(lambda first: {"input": GO + first["output"]}),
    "previous": by_responses(lambda first: {"input": [], "previous_response_id": first["id"]}),
    "references": by_responses(lambda r: {"input": GO + [{"id": i["id"]} for i in r["output"]]}),
    "messages": by_messages,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_api_gives_the_tokens_of_chat_completions(play, thinker, way):
    (expected,), (found,) = (play(act, SCRIPT, by=thinker) for act in (by_chat, WAYS[way]))
    assert found.failure is None and observations(found) == ["3"] and not thinker.notes
    for name in ("prompt_tokens", "response_tokens", "loss_mask"):
        assert getattr(found, name) == getattr(expected, name)


@pytest.mark.parametrize(
    ("api", "choice", "opening"),
    [
        ("chat/completions", "required", '<tool_call>{"name": "'),
        ("chat/completions", {"type": "function", "function": {"name": "add"}}, CALL[:25]),
        ("responses", "required", '<tool_call>{"name": "'),
        ("responses", {"type": "function", "name": "add"}, '<tool_call>{"name": "add"'),
        ("messages", {"type": "any"}, '<tool_call>{"name": "'),
        ("messages", {"type": "tool", "name": "add"}, '<tool_call>{"name": "add"'),
    ],
)
def test_a_forced_call_is_opened_with_tokens_that_are_not_trained(
    play, speaker, api, choice, opening
):
    async def act(base_url, **_):
        return {"got": json.dumps(ask(base_url, api, tool_choice=choice))}

    (sample,) = play(act, [CALL.removeprefix(opening)])
    assert speaker.text(sample.prompt_tokens).endswith(f"assistant\n{opening}")
    assert speaker.text(masked(sample, 1)) == f"{CALL.removeprefix(opening)}<|im_end|>"
    assert '"name": "add"' in sample.metadata["got"] and not speaker.notes
    assert seen(speaker, "verl") == CALL


@pytest.mark.parametrize("forks", [False, True])
def test_an_episode_goes_on_after_forced_calls_and_rewards_see_them_whole(play, speaker, forks):
    async def act(base_url, **_):
        messages = list(GO)
        for number in range(3):
            tools = BODIES["chat/completions"]["tools"][:: -1 if forks and number else 1]
            choice = "required" if number < 2 else "auto"
            # The opening holds the stop string, and that ends nothing.
            body = {"messages": messages, "tools": tools, "tool_choice": choice, "stop": "name"}
            turn = ask(base_url, "chat/completions", **body)["choices"][0]["message"]
            messages += [turn, {"role": "tool", "content": "3"}]

    rest = CALL.removeprefix('<tool_call>{"name": "')
    segments = play(act, [rest, rest, "Three."])
    assert len(segments) == 1 + forks
    trained = "".join(speaker.text(masked(one, 1)) for one in segments)
    assert trained == f"{rest}<|im_end|>" * 2 + "Three.<|im_end|>"
    assert seen(speaker, "verl") == f"{CALL}\ntool\n3\nassistant\n" * 2 + "Three."


FILE = {"role": "user", "content": [{"type": "input_file", "file_data": "data:"}]}
REFUSED = [
    ("responses", {"input": []}, "at least one item"),
    ("responses", {"input": [3]}, "list of objects"),
    ("responses", {"input": [FILE]}, "only text"),
    ("responses", {"input": [{"type": "computer_call"}]}, "computer_call"),
    ("responses", {"input": [{"type": "function_call"}]}, "needs a name"),
    ("responses", {"previous_response_id": "resp_9"}, "resp_9"),
    ("responses", {"conversation": "c"}, "'conversation' is not served"),
    ("responses", {"tools": [{"type": "web_search"}]}, "own function"),
    ("responses", {"tool_choice": {"type": "function", "name": "mul"}}, "'mul'"),
    ("responses", {"tool_choice": "required", "tools": []}, "no tools"),
    ("messages", {"messages": [FILE]}, "only text"),
    ("messages", {"messages": [*GO, {"role": "assistant", "content": "A"}]}, "prefilled"),
    ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "own function"),
    ("messages", {"tool_choice": {"type": "all"}}, "'tool_choice'"),
    ("messages", {"max_tokens": 0}, "1 or more"),
]


def test_what_cannot_be_served_is_refused_by_name_and_the_episode_goes_on(play):
    async def act(base_url, **_):
        answers = [post(f"{base_url}/{api}", BODIES[api] | body) for api, body, _ in REFUSED]
        ask(base_url, "responses")
        return {"answers": answers}

    (sample,) = play(act, ["."])
    for (api, _, words), (status, body) in zip(REFUSED, sample.metadata["answers"], strict=True):
        assert status == 400 and words in body["error"]["message"]
        assert (body.get("type") == "error") == (api == "messages")


def test_each_api_says_why_a_turn_ended(play):
    async def act(base_url, **_):
        cut = ask(base_url, "responses", max_output_tokens=2)
        bodies = ({"max_tokens": 2}, {"stop_sequences": ["d", "cd"]}, {})
        answers = [ask(base_url, "messages", **body) for body in bodies]
        ends = [[a["content"][0]["text"], a["stop_reason"], a["stop_sequence"]] for a in answers]
        return {"ends": [[cut["status"], cut["incomplete_details"]["reason"]], *ends]}

    assert play(act, ["xycdef"] * 4)[0].metadata["ends"] == [
        ["incomplete", "max_output_tokens"],
        ["xy", "max_tokens", None],
        ["xy", "stop_sequence", "cd"],
        ["xycdef", "end_turn", None],
    ]


def test_an_agent_that_raises_at_a_cut_turn_is_truncated(play):
    async def act(base_url, **_):
        assert ask(base_url, "responses")["status"] == "completed"

    (sample,) = play(act, ["xycdef"], max_new_tokens=2)
    assert sample.outcome == "truncated" and "cut short" in sample.failure


def test_answers_and_events_have_every_field_that_the_makers_types_require(play, thinker):
    anthropic, openai = (pytest.importorskip(name) for name in ("anthropic", "openai"))
    from pydantic import TypeAdapter

    async def act(base_url, **_):
        def events(api):
            body = json.dumps(BODIES[api] | {"stream": True}).encode()
            lines = urllib.request.urlopen(f"{base_url}/{api}", body).read().decode().splitlines()
            return [json.loads(line[5:]) for line in lines if line.startswith("data:")]

        models = json.load(urllib.request.urlopen(f"{base_url}/v1/models"))
        return {"responses": events("responses"), "messages": events("messages"), "list": models}

    got = play(act, SCRIPT[:1] * 2, by=thinker)[0].metadata
    TypeAdapter(list[openai.types.responses.ResponseStreamEvent]).validate_python(got["responses"])
    TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(got["messages"])
    (model,) = got["list"]["data"]
    assert openai.types.Model.model_validate(model).id == "policy"
    assert anthropic.types.ModelInfo.model_validate(model).max_input_tokens == 4096
    deltas = [event["delta"] for event in got["responses"] if "delta" in event]
    assert deltas == ["Hm.", "Adding.", '{"a": 1, "b": 2}']


@pytest.mark.parametrize(
    ("returned", "graded"),
    [
        ({}, "Said 7."),
        ({"answer": "42"}, "42"),
        ({"answer": 1e21}, f"{10**21}"),
        ({"answer": None}, ""),
    ],
)
def test_graders_read_an_agents_answer_in_place_of_the_last_turn(play, speaker, returned, graded):
    async def act(base_url, **_):
        ask(base_url, "responses")
        return json.loads(json.dumps(returned))

    (sample,) = play(act, ["Said 7."], label="42", columns={"answer": "42"})
    assert (seen(speaker, GRADER), seen(speaker, "verl")) == (graded, "Said 7.")
    assert sample.metadata["answer"] == "42" and not speaker.notes


@pytest.mark.parametrize("given", ["42", "B", 3, 1000, 0.5])
@pytest.mark.parametrize("source", ["label", "column"])
def test_an_agent_that_hands_back_its_label_is_not_graded_as_right(play, speaker, given, source):
    async def act(base_url, label, metadata, **_):
        ask(base_url, "responses")
        return {"answer": label if source == "label" else metadata["answer"]}

    play(act, ["Said 7."], label=given, columns={"answer": given})
    assert seen(speaker, "verl") == "Said 7."
    with pytest.raises(InputError, match="own label as 'answer'"):
        seen(speaker, GRADER)


def test_a_label_from_inside_a_column_is_not_graded_as_right(play, speaker):
    async def act(base_url, metadata, **_):
        ask(base_url, "responses")
        return {"answer": metadata["reward_model"]["ground_truth"]}

    play(act, ["Said 7."], label="42", columns={"reward_model": {"ground_truth": "42"}})
    with pytest.raises(InputError, match="own label as 'answer'"):
        seen(speaker, GRADER)


@pytest.mark.parametrize(("label", "read"), [("B", str), (3, int)])
def test_a_right_answer_of_one_character_is_graded(play, speaker, label, read):
    async def act(base_url, **_):
        return {"answer": read(ask(base_url, "responses")["output"][0]["content"][0]["text"])}

    play(act, [str(label)], label=label, columns={"answer": label})
    assert seen(speaker, GRADER) == str(label)


ANSWER = {"type": "json_schema", "schema": {"properties": {"total": {"type": "integer"}}}}


@pytest.mark.parametrize(
    ("api", "asked"),
    [
        ("chat/completions", {"response_format": {"type": "json_schema", "json_schema": ANSWER}}),
        ("responses", {"text": {"format": ANSWER}}),
        ("messages", {"output_config": {"format": ANSWER}}),
    ],
)
def test_the_model_sees_the_schema_that_it_is_asked_for(play, speaker, api, asked):
    async def act(base_url, **_):
        history = [*GO, {"role": "assistant", "content": "One."}, *GO]
        for messages in (GO, history):
            ask(base_url, api, **asked, **{"input" if api == "responses" else "messages": messages})

    (sample,) = play(act, ["One.", "Two."])
    assert speaker.text(sample.prompt_tokens).count(json.dumps(ANSWER["schema"])) == 1
    assert ["is not held to it" in note for note in speaker.notes] == [True]


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"continue_final_message": True}, "prefilled"),
        ({"add_generation_prompt": False}, "prefilled"),
        ({"messages": [*GO, {"role": "assistant", "content": "It", "prefix": True}]}, "prefilled"),
        ({"functions": FUNCTIONS}, "as 'tools'"),
    ],
)
def test_what_would_give_the_model_another_text_is_refused(play, asked, cause):
    async def act(base_url, **_):
        ask(base_url, "responses")
        return {"said": post(f"{base_url}/chat/completions", {"messages": GO} | asked)}

    status, answer = play(act, ["."])[0].metadata["said"]
    assert status == 400 and cause in answer["error"]["message"]


def test_openais_agents_sdk_traces_no_episode(play):
    pytest.importorskip("agents")

    async def act(base_url, **_):
        import agents

        ask(base_url, "responses")
        return {"trace": type(agents.trace("episode")).__name__}  # Never started, so never sent.

    assert play(act, ["Said 7."])[0].metadata["trace"] == "NoOpTrace"
