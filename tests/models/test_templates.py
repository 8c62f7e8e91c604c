"""Demonstrations and histories under real models' chat templates, which TRL installs."""

import json

import pytest

from megatron_rl import InputError
from megatron_rl.config import DataConfig
from megatron_rl.data.demonstrations import read_demonstrations
from megatron_rl.rows.messages import read_messages
from tests.support.rows import parquet, turns, write_rows
from tests.support.templates import DEEPSEEK_END as END
from tests.support.templates import FUNCTION, TOOLS, endings_of, oracle_of

BAR = "\uff5c"
CALLS_END = f"<{BAR}tool▁call▁end{BAR}><{BAR}tool▁calls▁end{BAR}>"


def calling(arguments, content=None):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def with_call(*arguments):
    result = {"role": "tool", "content": "RESULT"}
    return [*turns("ASK"), calling(*arguments), result, turns("", "DONE")[1]]


def read(codec, path):
    """Returns the text of the last row's last segment, and each run of the row's trained tokens."""
    *_, sample = read_demonstrations(
        str(path), DataConfig(), codec, codec.source.length_limit, print
    )
    runs = []
    for segment in sample.samples():
        runs.append([])
        for token, is_trained in zip(segment.response_tokens, segment.loss_mask, strict=True):
            runs[-1].append(token) if is_trained else runs.append([])
    whole = segment.prompt_tokens + segment.response_tokens
    return codec.tokenizer.decode(whole), [codec.tokenizer.decode(run) for run in runs if run]


@pytest.fixture
def render(real_template, tmp_path):
    return lambda name, **row: read(real_template(name), write_rows(tmp_path / "e.jsonl", [row]))


def is_the_templates_own(codec, text, messages, **options):
    """A demonstration stops at its last EOS, which for GLM is the next turn's header."""
    own = codec.tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return text.removesuffix("<|user|>").rstrip() == own.rstrip()


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("qwen2_5", ["ONE<|im_end|>", "TWO<|im_end|>"]),
        ("qwen3", [f"<think>\n\n</think>\n\n{n}<|im_end|>" for n in ("ONE", "TWO")]),
        ("glm4moe", ["\n<think></think>\nONE<|user|>", "\n<think></think>\nTWO<|user|>"]),
        ("gptoss", [f"<|channel|>final<|message|>{n}<|return|>" for n in ("ONE", "TWO")]),
        ("deepseekv3", [f"</think>\n\n{n}{END}" for n in ("ONE", "TWO")]),
        ("llama3_1", ["ONE<|eot_id|>", "TWO<|eot_id|>"]),
        ("gemma3", ["ONE<end_of_turn>", "TWO<end_of_turn>"]),
    ],
)
def test_a_plain_conversation(render, real_template, name, trained):
    messages = [{"role": "system", "content": "BRIEF"}, *turns("ASK", "ONE", "AGAIN", "TWO")]
    text, found = render(name, messages=messages)
    assert found == trained
    if name not in ("gptoss", "deepseekv3"):  # For the date, and for a prompt's <think>.
        assert is_the_templates_own(real_template(name), text, messages)


@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("qwen3", "<think>\n{}\n</think>\n\n{}"),
        ("glm4moe", "\n<think>{}</think>\n{}"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>{}<|end|>"
            + "<|start|>assistant<|channel|>final<|message|>{}",
        ),
        ("deepseekv3", "{}\n</think>\n\n{}"),
    ],
)
def test_every_turns_reasoning_is_trained_on(render, name, form, key):
    messages = turns("ASK", "ONE", "AGAIN", "TWO")
    messages[1][key], messages[3][key] = "HM", "SO"
    _, (first, second) = render(name, messages=messages)
    assert first.startswith(form.format("HM", "ONE"))
    assert second.removeprefix(form.format("SO", "TWO")) in endings_of(name)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma3"])
def test_reasoning_is_refused_where_the_template_has_no_place_for_it(render, name):
    with pytest.raises(InputError, match=r"line 1: the chat template leaves out 'HM'"):
        render(name, messages=[*turns("ASK"), turns("", "ONE")[1] | {"reasoning_content": "HM"}])


@pytest.mark.parametrize("arguments", [{"a": 1}, '{"a": 1}'])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'),
        ("qwen3", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'),
        ("glm4moe", "<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call><|observation|>"),
        ("gptoss", ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>'),
        ("deepseekv3", f'add\n```json\n{{"a": 1}}\n```{CALLS_END}{END}'),
        ("llama3_1", '{"name": "add", "parameters": {"a": 1}}<|eot_id|>'),
    ],
)
def test_a_tool_call_is_trained_on_and_its_result_is_not(
    render, real_template, name, call, arguments
):
    text, (first, second) = render(name, messages=with_call(arguments), tools=TOOLS)
    assert first.endswith(call) and "DONE" in second
    assert "RESULT" in text and "RESULT" not in first + second
    assert "Adds." in text
    if name not in ("gptoss", "deepseekv3"):
        native = with_call({"a": 1}, "")
        assert is_the_templates_own(real_template(name), text, native, tools=TOOLS)


def test_calls_that_a_template_would_lose_are_refused(render):
    with pytest.raises(InputError, match="no place for tool calls"):
        render("gemma3", messages=with_call({"a": 1}))
    messages = with_call({"a": 1})
    messages[1]["tool_calls"] *= 2
    with pytest.raises(InputError, match="leaves out a tool call of message 2"):
        render("gptoss", messages=messages)


def test_a_result_that_a_template_puts_inside_the_turn_is_never_trained_on(render):
    for beside in (None, "WAIT"):
        text, trained = render("gemma4", messages=with_call({"a": 1}, beside))
        assert "RESULT" in text and "RESULT" not in "".join(trained)


@pytest.mark.parametrize(
    ("turn", "trained"),
    [({"reasoning_content": "HM"}, "HM\n<channel|>DONE<turn|>"), ({}, "<channel|>DONE<turn|>")],
)
def test_gemma_4s_thinking_after_a_result_opens_once(render, turn, trained):
    *history, last = with_call({"a": 1})
    options = {"enable_thinking": True}
    text, runs = render("gemma4_v5", messages=[*history, last | turn], chat_template_kwargs=options)
    assert runs[-1] == trained and text.endswith(f"<tool_response|><|channel>thought\n{trained}")


def test_gemma_4s_empty_thought_stays_in_the_prompt(render):
    text, runs = render("gemma4_v6", messages=turns("ASK", "ONE"))
    assert runs == ["ONE<turn|>"] and text.endswith("<|channel>thought\n<channel|>ONE<turn|>")


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think"])
@pytest.mark.parametrize("opening", ["<think>", ""])
def test_thinking_in_the_content_follows_the_prompts_own_tag(render, name, opening):
    text, runs = render(name, messages=turns("ASK", f"{opening}HM</think>\nONE"))
    assert runs == [f"HM</think>\nONE{endings_of(name)[0]}"] and text.count("<think>") == 1


def test_an_answer_that_quotes_its_end_token_is_trained_on_whole(render):
    assert render("qwen2_5", messages=turns("ASK", "A<|im_end|>B"))[1] == ["A<|im_end|>B<|im_end|>"]


def test_results_are_paired_with_their_calls_by_id(real_template):
    turn = calling({"a": 1})
    turn["tool_calls"] = [turn["tool_calls"][0] | {"id": name} for name in "xy"]
    x, y = ({"role": "tool", "tool_call_id": name, "content": f"FOR {name}"} for name in "xy")
    codec, asked = real_template("qwen2_5"), [*turns("ASK"), turn]
    expected = oracle_of(codec.tokenizer).text([*asked, x, y], {})
    assert codec.render(read_messages([*asked, y, x])) == expected
    unknown = [y | {"tool_call_id": "z"}, x]
    assert read_messages([*asked, *unknown])[2:] == unknown


def test_text_parts_and_a_developers_messages_are_treated_as_by_vllm(real_template):
    parts = {"role": "user", "content": [{"type": "text", "text": text} for text in "AB"]}
    system, developer = (
        {"role": role, "content": role.upper()} for role in ("system", "developer")
    )
    for name, given, meant in [
        ("qwen2_5", [developer, parts], [system | {"content": "DEVELOPER"}]),
        ("qwen3", [system, parts, developer], [system | {"content": "SYSTEM\n\nDEVELOPER"}]),
        ("gptoss", [developer, parts], [developer]),
    ]:
        codec = real_template(name)
        expected = oracle_of(codec.tokenizer).text([*meant, *turns("A\nB")], {})
        assert codec.render(read_messages(given)) == expected


def test_reasoning_is_refused_where_the_template_has_closed_the_thinking(render):
    messages = [*turns("ASK"), turns("", "ONE")[1] | {"reasoning_content": "HM"}]
    with pytest.raises(InputError, match="closes the thinking"):
        render("deepseekv3_v5", messages=messages)
    _, (trained,) = render(
        "deepseekv3_v5", messages=messages, chat_template_kwargs={"thinking": True}
    )
    assert trained == f"HM\n</think>\n\nONE{END}"


def test_other_trainers_spellings_of_a_call(render):
    call = json.dumps({"name": "add", "arguments": {"a": 1}})
    texts = ["ASK", call, "RESULT", "DONE"]
    expected = render("qwen3", messages=with_call({"a": 1}), tools=TOOLS)
    roles = zip(["human", "function_call", "observation", "gpt"], texts, strict=True)
    sharegpt = [{"from": role, "value": text} for role, text in roles]
    assert render("qwen3", conversations=sharegpt, tools=json.dumps([FUNCTION])) == expected
    roles = zip(["user", "tool_call", "tool_response", "assistant"], texts, strict=True)
    swift = [{"role": role, "content": text} for role, text in roles]
    assert render("qwen3", messages=swift, tools=json.dumps(TOOLS)) == expected
    langchain = with_call({})
    langchain[1]["tool_calls"] = [{"name": "add", "args": {"a": 1}, "type": "tool_call"}]
    assert render("qwen3", messages=langchain, tools=TOOLS) == expected


def test_parquet_gives_a_call_none_of_the_other_rows_arguments(render, real_template, tmp_path):
    rows = [{"messages": with_call({"b": 2})}, {"messages": with_call({"a": 1})}]
    (tmp_path / "e.parquet").write_bytes(parquet(rows))
    assert read(real_template("qwen3"), tmp_path / "e.parquet") == render("qwen3", **rows[1])


def test_a_rows_own_switch_for_thinking(render):
    row = {"messages": turns("ASK", "ONE"), "chat_template_kwargs": {"enable_thinking": False}}
    assert render("qwen3", **row)[1] == ["ONE<|im_end|>"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm4moe", "llama3_1"])
def test_a_prompt_whose_history_has_a_call_without_content(real_template, name):
    expected = real_template(name).tokenizer.apply_chat_template(
        with_call({"a": 1}, "")[:3], tokenize=False, add_generation_prompt=True
    )
    assert real_template(name).render(read_messages(with_call('{"a": 1}')[:3])) == expected
