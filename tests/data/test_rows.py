"""What a row says is honoured, or else refused by file and line."""

import datetime
import json
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError, SampleMixin, load_rollouts
from megatron_rl.config import DataConfig
from megatron_rl.data.prompts import PromptSet
from megatron_rl.data.sources import open_sources
from megatron_rl.models.limits import LengthLimit
from megatron_rl.planning.inputs import AnyRow
from megatron_rl.rows.columns import read_nested
from megatron_rl.rows.demonstrations import DemonstrationReader
from megatron_rl.rows.messages import reasoning_of
from megatron_rl.rows.reader import PromptReader
from tests.support.rows import (
    codec_for,
    load_prompts,
    marked_demonstration,
    parquet,
    spelled,
    turns,
    write_rows,
)
from tests.support.runs import read_metrics, refusal, train
from tests.support.tiny import TEMPLATE, save_byte_tokenizer

SYSTEM = {"role": "system", "content": "hi"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
MISNAMED_ARGUMENTS = json.dumps({"name": "f", "params": {"a": 1}})


def line(**row):
    return json.dumps({"label": 2} | row) + "\n"


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"query": "1"}, "u:1<eot>"),
        ({"System": "hi", "Question": "1"}, "s:hi<eot>u:1<eot>"),
        ({"system_prompt": "hi", "query": "1"}, "s:hi<eot>u:1<eot>"),
        ({"query": "1", "history": [["2", "3"]]}, "u:2<eot>a:3<eot>u:1<eot>"),
        ({"query": "1", "history": "of rome"}, "u:1<eot>"),
        ({"query": "1", "history": '[\n ["2", "3"]\n]'}, "u:2<eot>a:3<eot>u:1<eot>"),
        ({"query": "1", "system": "", "system_prompt": "hi"}, "s:hi<eot>u:1<eot>"),
        ({"query": "1", "system": [{"type": "text", "text": "hi"}]}, "s:hi<eot>u:1<eot>"),
        ({"prompt": json.dumps([{"name": "x", "Role": "user", "Content": "1"}])}, "u:1<eot>"),
        ({"prompt": "1", "extra_info": {"tools_kwargs": {"f": None}}}, "u:1<eot>"),
        (
            {"prompt": [{"role": "User", "content": "1"}, {"role": "Assistant", "content": "2"}]},
            "u:1<eot>",
        ),
        ({"conversations": [{"from": "human", "value": "1"}]}, "u:1<eot>"),
        (
            {"prompt": turns([{"type": "text", "text": "1"}, {"type": "text", "text": "2"}])},
            "u:1\n2<eot>",
        ),
        ({"prompt": json.dumps(turns("1"))}, "u:1<eot>"),
        ({"messages": [json.dumps(turns("1")[0])]}, "u:1<eot>"),
        (
            {"prompt": "1", "images": [], "tools": None, "agent_name": "single_turn_agent"},
            "u:1<eot>",
        ),
    ],
)
def test_a_prompt_is_read_as_meant(load, row, text):
    assert spelled(load(line(**row))) == f"<s>{text}A:"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"Instruction": "add", "Input": "1"}, "split over"),
        ({"prompt": "1", "Video": "a.mp4"}, "'Video' would not reach"),
        ({"prompt": "1", "videos": ["a.mp4"]}, "'videos' would not reach"),
        ({"prompt": "1", "Tools": [{"name": "f"}]}, "'tools' would not reach"),
        ({"prompt": turns([{"type": "audio"}])}, "content must be text"),
        ({"prompt": "1", "agent_name": "tool_agent"}, "'agent_name' asks for an episode"),
        ({"prompt": "1", "extra_info": {"tools_kwargs": {"f": {}}}}, "'tools_kwargs' asks for"),
        ({"prompt": [SYSTEM, *turns(" ")]}, "is empty"),
        ({"prompt": '[{"role": "user", "text": "1"}]'}, "needs a role and content"),
        ({"prompt": "1", "system": float("nan")}, "must be text"),
        ({"prompt": r'[{"role": "user", "content": "\boxed{\pi}"}]'}, "write it as JSON"),
        ({"prompt": "1", "label": None, "answer": None, "solution": "so 3"}, "missing or empty"),
        ({"prompt": "1", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set"),
        (
            {"prompt": [*turns("1"), {"role": "assistant", "tool_calls": [CALL]}, *turns("2")]},
            "no place for tool calls",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(load, row, cause):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{cause}"):
        load(line(prompt="1") + line(**row))


def test_an_empty_answer_in_a_table_is_not_replaced_by_the_solution(load):
    with pytest.raises(InputError, match="line 3: the reward needs a label"):
        load("question,answer,solution\na,1,so 1\nb,,see page 7\n", "a.csv")


def test_a_role_that_the_template_would_skip_is_refused(load):
    users_only = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(InputError, match=r"line 1: .*leaves out message 1, whose role is 'system'"):
        load(line(prompt=[SYSTEM, *turns("1")]), template=users_only)


@pytest.mark.parametrize("role", ["asistant", "Assistent", "usre", "sytem"])
def test_a_misspelled_role_is_refused(load, marked, role):
    messages = [*turns("1"), {"role": role, "content": "2"}, *turns("3", "4")]
    with pytest.raises(InputError, match=f"line 1: the role '{role.lower()}' would not count as"):
        load(line(prompt=messages))
    with pytest.raises(InputError, match="would not count as"):
        marked({"messages": messages})


@pytest.mark.parametrize("role", ["context", "user2"])
def test_an_unusual_role_is_counted(load, role):
    unusual = [*turns("1"), {"role": role, "content": "2"}]
    assert "role is none of" in load(line(prompt=unusual)).summary.notes[0]
    assert spelled(load(line(prompt=[{"role": "User:", "content": "1"}]))) == "<s>u:1<eot>A:"


def test_a_rows_own_template_arguments(load):
    row = {"prompt": "1", "chat_template_kwargs": {"opening": "B"}}
    own, plain = load(line(**row)), load(line(prompt="1"))
    assert spelled(own).endswith("B:") and own.summary.fingerprint != plain.summary.fingerprint
    assert own._codec.tokenized(SampleMixin.to_samples([row]))[0].prompt_tokens == (
        own[0].prompt_tokens
    )


def test_a_final_assistant_turn_is_counted_or_continued(load):
    content = line(prompt=turns("1", "plan:")) * 2 + line(prompt="1")
    (note,) = load(content).summary.notes
    assert "in 2 rows" in note and "--continue-final-message" in note
    continued = load(content, continue_final_message=True)
    assert spelled(continued) == "<s>u:1<eot>a:plan:" and not continued.summary.notes


def test_prompts_that_are_rendered_already_are_refused(load):
    content = line(prompt="1") + line(prompt="<s>u:1<eot>A:")
    with pytest.raises(InputError, match=r"line 2: .*--no-apply-chat-template"):
        load(content)
    (note,) = load(line(prompt="what is <eot>?") + line(prompt=turns("<s>?"))).summary.notes
    assert "in 2 rows of" in note
    assert not load(content, apply_chat_template=False).summary.notes


def test_a_system_column_gives_way_to_a_system_message_with_a_note(load, marked):
    prompts = load(line(prompt=[SYSTEM, *turns("1")], system="other"))
    assert (
        spelled(prompts) == "<s>s:hi<eot>u:1<eot>A:" and "system column" in prompts.summary.notes[0]
    )
    row = {"messages": [SYSTEM, *turns("1", "2")], "system": "other"}
    assert marked(row) == "<s>s:hi<eot>u:1<eot>a:[2<eot>]"


def test_a_prompt_template(load, marked):
    template = "get {target} from {Nums} {{}}"
    (sample,) = load(line(target=7, nums=[3, 4]), prompt_template=template)
    assert sample.prompt == "get 7 from [3, 4] {}" and sample.metadata["nums"] == [3, 4]
    table = load("Title\ntarget;nums;label\n7;[3, 4];2\n", "a.csv", prompt_template=template)
    assert table[0].prompt == sample.prompt
    assert marked({"n": 1, "response": "2"}, prompt_template="{n}+1") == "<s>u:1+1<eot>a:[2<eot>]"
    with pytest.raises(InputError, match=r"line 1: no column 'Nums' \(--prompt-template\)"):
        load(line(target=7), prompt_template=template)


@pytest.mark.parametrize("template", [r"\boxed{}", "{a", "none", "{a!r}"])
def test_a_broken_prompt_template_is_refused(run_flags, template):
    assert "double a brace" in refusal(*run_flags, "--prompt-template", template)


@pytest.mark.parametrize("pattern", ["**", "**/*", "*"])
def test_a_glob_reads_each_file_once(tiny, tmp_path, pattern):
    (tmp_path / "sub" / "deep").mkdir(parents=True)
    for name, label in (("a.jsonl", 1), ("sub/b.jsonl", 2), ("sub/deep/c.jsonl", 3)):
        (tmp_path / name).write_text(line(prompt="1", label=label))
    assert [sample.label for sample in load_prompts(tiny, tmp_path / pattern)] == [1, 2, 3]


def test_a_csv_that_pandas_made_from_parquet(load, tmp_path):
    ask = {"role": "user", "content": "it's {a} {b}\n" + "array(1, dtype=x) " * 4}
    row = {"prompt": [SYSTEM, ask], "reward_model": {"ground_truth": "2"}}
    row["extra_info"] = {"tests": ["a", "b"], "sizes": [1, 2]}
    (tmp_path / "a.parquet").write_bytes(parquet([row]))
    (sample,) = load(pandas.read_parquet(tmp_path / "a.parquet").to_csv(), "a.csv")
    assert (sample.prompt, sample.label) == (row["prompt"], "2")
    assert sample.metadata["extra_info"] == row["extra_info"]


@given(st.lists(st.dictionaries(st.sampled_from("ab"), st.text(), min_size=1), min_size=1))
def test_a_cell_gives_back_what_json_python_or_numpy_printed(value):
    for text in (json.dumps(value), repr(value), str(pandas.Series(value).to_numpy())):
        assert read_nested(text) == value


def test_json_in_a_cell_of_text_stays_as_it_was_typed(load, tiny, tmp_path):
    assert load('prompt,label\n"{""a"": true}",2\n', "a.csv")[0].prompt == '{"a": true}'
    (tmp_path / "e.csv").write_text('instruction,input,output\nsay,"{""a"": true}",2\n')
    expected = 'say\n\n{"a": true}'.translate(dict.fromkeys(map(ord, '{"}'), "<unk>"))
    assert marked_demonstration(tiny, tmp_path / "e.csv") == f"<s>u:{expected}<eot>a:[2<eot>]"


@given(st.text(st.characters(codec="utf-8"), max_size=30), st.sampled_from(["utf-8", "utf-16"]))
def test_any_text_comes_back_from_its_file(tmp_path_factory, text, encoding):
    path = tmp_path_factory.mktemp("text") / "a.jsonl"
    path.write_bytes(json.dumps({"prompt": text}, ensure_ascii=False).encode(encoding))
    (source,) = open_sources(str(path), [], pytest.fail)
    assert list(source.rows) == [(1, {"prompt": text})]


def test_types_that_json_lacks_reach_the_reward_and_are_recorded_as_text(run_flags, tmp_path):
    row = {"prompt": "1", "label": Decimal("2.50"), "day": datetime.date(2020, 1, 2), "blob": b"\1"}
    (tmp_path / "a.parquet").write_bytes(parquet([row]))
    (tmp_path / "r.py").write_text(
        "def typed(completions, day, blob, **_):\n"
        "    return [d.year + b[0] for d, b in zip(day, blob)]"
    )
    (tmp_path / "run.yaml").write_text(f"custom-rm-path: {tmp_path}/r.py:typed")
    flags = [word for word in run_flags if not str(word).endswith(("prompts.jsonl", "prompt-data"))]
    flags += ["--prompt-data", tmp_path / "a.parquet", "--config", tmp_path / "run.yaml"]
    recording = f"--save-debug-rollout-data={tmp_path}/{{rollout_id}}.pt"
    train(*flags, "--debug-rollout-only", recording, "--save", tmp_path / "run")
    assert read_metrics(tmp_path / "run")[0]["rollout/rewards/typed/mean"] == 2021
    (sample, *_), _ = load_rollouts(tmp_path / "0.pt")
    assert sample.metadata == {"label": "2.50", "day": "2020-01-02", "blob": "AQ=="}


@pytest.mark.parametrize(
    "mark",
    [{"loss": False}, {"step_loss_mask": 0}, {"weight": 0}, {"train": False}, {"masked": True}],
)
def test_a_turn_that_is_marked_wrong_is_context_only(marked, mark):
    messages = turns("1", "x", "2", "y", "3", "z")
    messages[1] |= mark
    messages[5] |= mark
    assert marked({"messages": messages}) == "<s>u:1<eot>a:x<eot>u:2<eot>a:[y<eot>]"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "1", "response": "2", "videos": ["a.mp4"]}, "would not reach"),
        ({"prompt": "", "response": "2"}, "needs a prompt"),
        ({"messages": turns("1", " ")}, "turn is empty"),
        ({"messages": [*turns("1"), turns("", "2")[1] | {"loss": False}]}, "not trained on"),
        ({"messages": [*turns("1"), turns("", "2")[1] | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [*turns("1"), turns("", "2")[1] | {"thinking": "hm"}]}, "leaves out 'hm'"),
        ({"messages": [*turns("1"), {"role": "tool_call", "content": "{f"}]}, "valid JSON"),
        ({"prompt": "1", "completion": "2", "label": False}, "an answer to avoid"),
        ({"messages": turns("1", "2", "3"), "chosen": "4", "rejected": "5"}, "a preference"),
        (
            {"messages": [*turns("1", "2"), {"role": "tool_call", "content": "{}", "loss": False}]},
            "only part of a turn",
        ),
        (
            {"messages": [*turns("1"), {"role": "tool_call", "content": MISNAMED_ARGUMENTS}]},
            "belong under 'arguments'",
        ),
    ],
)
def test_a_demonstration_that_cannot_be_honoured_is_refused(marked, row, cause):
    with pytest.raises(InputError, match=f"e.jsonl, line 1: .*{cause}"):
        marked(row)


def test_the_headers_case_changes_no_demonstration(tiny, tmp_path):
    (tmp_path / "e.csv").write_text("System,Question,Answer\nhi,1,2\n")
    same = write_rows(tmp_path / "e.jsonl", [{"system": "hi", "query": "1", "response": "2"}])
    for path in (tmp_path / "e.csv", same):
        assert marked_demonstration(tiny, path) == "<s>s:hi<eot>u:1<eot>a:[2<eot>]"


@pytest.mark.parametrize("key", ["prompt", "messages"])
def test_only_the_answer_to_a_prompt_of_several_turns_is_trained_on(marked, key):
    for answer in ("4", [turns("", "4")[1]]):
        row = {key: turns("1", "2", "3"), "response": answer}
        assert marked(row) == "<s>u:1<eot>a:2<eot>u:3<eot>a:[4<eot>]"


@pytest.mark.parametrize("text", ['[{"value": 3}] sum it', '[{"role": "admin", "name": "x"}]'])
def test_json_that_holds_no_messages_is_text(load, text):
    assert load(line(prompt=text))[0].prompt == text


@pytest.mark.parametrize("through_parquet", [False, True])
def test_a_history_that_pandas_wrote(load, tmp_path, through_parquet):
    rows = [{"query": "5", "label": 2, "history": [["what's 1?", "2"], ["3", "4"]]}]
    (tmp_path / "a.parquet").write_bytes(parquet(rows))
    table = (
        pandas.read_parquet(tmp_path / "a.parquet") if through_parquet else pandas.DataFrame(rows)
    )
    assert load(table.to_csv(), "a.csv")[0].prompt == turns("what's 1?", "2", "3", "4", "5")


@pytest.mark.parametrize(
    "history",
    [
        [{"user": "2", "assistant": "3"}],
        [{"Question": "2", "Answer": "3"}],
        [{"role": "user", "content": "2"}, {"content": "3"}],
    ],
)
def test_earlier_turns_that_cannot_be_read_are_refused(load, history):
    with pytest.raises(InputError, match="line 1: 'history' must be a list of"):
        load(line(prompt="1", history=history))


def test_what_the_model_does_not_see_is_counted(load):
    (note,) = load(line(prompt="1", history=[{"move": "e4"}])).summary.notes
    assert "'history' holds no turns" in note
    (note,) = load(line(a="1", b=None), prompt_template="{a} {b}").summary.notes
    assert "'b' is empty" in note
    with pytest.raises(InputError, match="line 1: every column"):
        load(line(a=" ", b=None), prompt_template="Add {a} {b}")


@pytest.mark.parametrize("name", ["a|b", '"a; b"', "a;b;c"])
def test_a_columns_name_may_hold_another_delimiter(load, name):
    (sample,) = load(f"prompt,label,{name}\n1,2,3\n", "a.csv")
    assert (sample.prompt, sample.label, sample.metadata[name.strip('"')]) == ("1", "2", "3")


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"question": "1", "response": "so 2", "answer": "2"}, {}),
        ({"question": "1", "Answer": "2", "Response": "so 2"}, {}),
        ({"n": "1", "answer": "2", "response": "so 2"}, {"prompt_template": "{n}"}),
        ({"cot": "1", "answer": "so 2"}, {"prompt_template": "{cot}"}),
        ({"question": "1", "answer": "so 2", "solution": "so 2", "cot": ""}, {}),
        ({"question": "1", "answer": "so 2", "prompt": None, "response": None}, {}),
        ({"question": "1", "answer": "2", "solution": "so 2"}, {"response_key": "solution"}),
        ({"question": "1", "answer": "so 2", "response": "2"}, {"response_key": "answer"}),
        ({"problem": "1", "answer": "2", "Solution": "so 2"}, {"response_key": "solution"}),
        ({"q": "1", "prompt": "3", "a": "so 2"}, {"input_key": "q", "response_key": "a"}),
        ({"n": "1", "a": "so 2", "output": "2"}, {"prompt_template": "{n}", "response_key": "a"}),
        ({"messages": turns("1"), "a": "so 2", "response": "2"}, {"response_key": "a"}),
        ({"messages": turns("1", "2"), "a": "so 2"}, {"response_key": "a"}),
        ({"messages": turns("1", "so 2")}, {"response_key": "a"}),
        ({"q": "1", "response": "so 2"}, {"input_key": "q"}),
        ({"instruction": "1", "input": "", "output": "so 2"}, {"input_key": "input"}),
    ],
)
def test_the_worked_answer_is_trained_on(marked, row, settings):
    assert marked(row, **settings) == "<s>u:1<eot>a:[so 2<eot>]"


@pytest.mark.parametrize("other", ["solution", "Rationale", "output", "completion", "generations"])
@pytest.mark.parametrize("template", [None, "{question}"])
def test_a_bare_answer_is_never_chosen_over_a_worked_one(marked, other, template):
    row = {"question": "1", "answer": 2, other: "so 2"}
    if template and other in ("output", "completion"):
        assert marked(row, prompt_template=template).endswith("[so 2<eot>]")
    else:
        with pytest.raises(
            InputError, match=f"line 1: both 'answer' and '{other}' .* --response-key"
        ):
            marked(row, prompt_template=template)


@pytest.mark.parametrize(
    ("row", "key", "cause"),
    [
        ({"question": "1", "response": None, "answer": "2"}, None, "is empty.* --response-key"),
        ({"problem": "1", "solution": "2"}, None, "no expert columns.* --response-key"),
        ({"question": "1", "answer": "2"}, "a", r"no column 'a' \(--response-key\)"),
        ({"question": "1", "answer": "2", "a": None}, "a", r"'a' \(--response-key\) is empty"),
        ({"q": "1", "a": "2"}, "a", "no prompt column.* --input-key"),
    ],
)
def test_a_missing_answer_is_not_replaced(marked, row, key, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        marked(row, response_key=key)


@pytest.mark.parametrize("column", ["reasoning_content", "Thinking"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "1", "completion": "2"},
        {"instruction": "1", "output": "2"},
        {"messages": turns("1", "2")},
        {"messages": [*turns("1"), {"role": "assistant", "content": "2", "thinking": "so"}]},
    ],
)
def test_thinking_in_a_column_is_the_answers(row, column):
    answer = DemonstrationReader().read_demonstration(row | {column: "so"}).prompt[-1]
    assert (reasoning_of(answer), answer["content"]) == ("so", "2")


def test_thinking_that_is_already_used_is_not_added():
    row = {"prompt": "1", "response": "<think>so</think>2", "thinking": "so", "reasoning": "on"}
    for reader in (DemonstrationReader(), DemonstrationReader(response_key="thinking")):
        assert not reasoning_of(reader.read_demonstration(row).prompt[-1])
        assert "'reasoning' is left out" in next(reader.notes("a"))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"input": "3"}, "split over 'prompt' and 'input'"),
        ({"Instruction": "add"}, "split over '(prompt' and 'Instruction|instruction' and 'prompt)"),
        ({"context": ["3"]}, "split over 'prompt' and 'context'"),
        ({"thinking": True}, "must be the text"),
        ({"thinking": "so", "reasoning_content": "hi"}, "other thinking"),
        ({"tools": [{"name": "f"}], "functions": [{"name": "g", "parameters": {}}]}, "disagree"),
    ],
)
@pytest.mark.parametrize("key", [None, "response"])
def test_no_part_of_a_demonstration_is_dropped(marked, columns, cause, key):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        marked({"prompt": "1", "response": "2"} | columns, response_key=key)


def test_a_flag_says_what_becomes_of_input(marked):
    row = {"prompt": "1", "input": "3", "response": "2"}
    assert marked(row, input_key="prompt") == marked(row | {"input": "1"})
    assert marked(row, prompt_template="{prompt} {input}") == "<s>u:1 3<eot>a:[2<eot>]"


@pytest.mark.parametrize(
    "read", [PromptReader().read_prompt, DemonstrationReader().read_demonstration]
)
def test_functions_are_tools_if_they_are_schemas(read):
    row, schemas = {"prompt": "1", "response": "2"}, [{"name": "f", "parameters": {}}]
    tools = [{"type": "function", "function": schemas[0]}]
    for value in (schemas, json.dumps(schemas)):
        assert read(row | {"functions": value}).options == {"tools": tools}
    assert read(row | {"functions": ["sin", "cos"]}).options == {}


def test_a_table_whose_columns_are_named_by_flags(tiny, tmp_path):
    (tmp_path / "e.csv").write_text("Title\nQ;A\n1;2\n")
    found = marked_demonstration(tiny, tmp_path / "e.csv", input_key="q", response_key="a")
    assert found == "<s>u:1<eot>a:[2<eot>]"


def real_codec(folder, name, **settings):
    pytest.importorskip("trl")
    template = Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"
    save_byte_tokenizer(folder, template.read_text(encoding="utf-8"), ["<end>"])
    return codec_for(folder, DataConfig(**settings))


def rendered(codec, path):
    rows = PromptSet([str(path)], DataConfig(), codec, AnyRow(), LengthLimit("", 9999), 8)
    return [codec.decode(sample.prompt_tokens, special_tokens=True) for sample in rows]


@pytest.mark.parametrize("name", ["glm4moe", "qwen3"])
def test_verls_enable_thinking_reaches_the_template(tmp_path, name):
    codec = real_codec(tmp_path, name)
    off, on, default = (
        codec.tokenizer.apply_chat_template(
            turns("1"), tokenize=False, add_generation_prompt=True, **options
        )
        for options in ({"enable_thinking": False}, {"enable_thinking": True}, {})
    )
    assert off != on
    for values in ([False, True, None], ["false", "TRUE", ""], [0, 1, None]):
        frame = pandas.DataFrame({"prompt": "1", "enable_thinking": values})
        frame.to_csv(tmp_path / "a.csv")
        frame.to_parquet(tmp_path / "a.parquet")
        frame.to_json(tmp_path / "a.json", orient="records")
        assert rendered(codec, tmp_path / "a.*") == [off, on, default] * 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"enable_thinking": "maybe"}, "must be true or false"),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, "disagree"),
    ],
)
def test_an_unclear_enable_thinking_is_refused(load, row, cause):
    with pytest.raises(InputError, match=f"line 1: 'enable_thinking' .*{cause}"):
        load(line(prompt="1", **row))


def test_a_demonstration_has_its_own_enable_thinking(marked):
    template = "{{ 'x' if enable_thinking is false }}" + TEMPLATE.replace("'A'", "'a'")
    row = {"messages": turns("1", "2")}
    assert marked(row | {"enable_thinking": "False"}, template) == "x" + marked(row, template)


@pytest.mark.parametrize("name", ["llama3_1", "qwen3"])
def test_an_empty_list_of_tools_offers_none(tmp_path, name):
    tools = [{"type": "function", "function": {"name": "f", "description": ".", "parameters": {}}}]
    codec = real_codec(tmp_path, name, apply_chat_template_kwargs={"tools": tools})
    with_tools, without = (
        codec.tokenizer.apply_chat_template(
            turns("1"), offered, tokenize=False, add_generation_prompt=True
        )
        for offered in (tools, None)
    )
    rows = [{"prompt": "1", "tools": value} for value in ([], "[]", None, "")]
    path = write_rows(tmp_path / "a.jsonl", [*rows, {"prompt": "1"}])
    assert rendered(codec, path) == [without] * 2 + [with_tools] * 3


def test_an_empty_list_of_tools_changes_nothing_in_a_run_without_tools(load):
    assert load(line(prompt="1", tools=[])).summary == load(line(prompt="1")).summary
