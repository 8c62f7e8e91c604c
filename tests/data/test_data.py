import csv
import gzip
import io
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError, Sample
from megatron_rl.data.sources import arithmetic_rows
from megatron_rl.data.stream import Stream
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.rewards.graders import GRADERS
from tests.support.rows import load_prompts, parquet, spelled
from tests.support.tiny import BOS

ASK = [{"role": "user", "content": "1+1"}]
GOOD = '{"prompt": "1+1", "label": "2"}\n'


def content_of(prompts):
    return [(s.prompt_tokens, GRADERS["gsm8k"].read_label(s.label)) for s in prompts]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "1+1", "answer": "one and one\n#### 2"},
        {"prompt": ASK, "reward_model": {"style": "rule", "ground_truth": "2"}, "solution": "5"},
        {"input": "1+1", "label": 2, "metadata": {}},
        {"messages": [*ASK, {"role": "assistant", "content": "2"}], "solution": "2"},
    ],
)
def test_row_formats_give_the_same_tokens(load, row):
    prompts = load(json.dumps(row))
    assert spelled(prompts) == "<s>u:1+1<eot>A:"
    assert GRADERS["gsm8k"].read_label(prompts[0].label) == 2


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{GOOD}\ufeff{GOOD}",
        f"\n{GOOD} \n{GOOD}\n".replace("\n", "\r\n"),
        (GOOD * 2).encode("utf-16"),
    ],
)
def test_files_as_editors_save_them(load, content):
    assert list(load(content)) == list(load(GOOD * 2))


def test_a_line_separator_inside_a_string_does_not_end_the_row(load):
    assert load('{"prompt": "a\u2028b", "label": 1}')[0].prompt == "a\u2028b"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "1+', "not valid JSON"),
        (b"[1, 2]", "must be an object"),
        (b'{"text": "1+1"}', "no prompt column.*'text'.*--input-key"),
        (b'{"prompt": "1+1"}', "needs a label"),
        (b'{"prompt": "1+1", "label": "two"}', "no answer in the label 'two'"),
        (b'{"prompt": " ", "label": 1}', "is empty"),
        (b'{"prompt": 5, "label": 1}', "must be text"),
        (b'{"prompt": "a", "prompt": "b"}', "appears twice"),
        (b'{"prompt": "\\ud800", "label": 1}', "not valid Unicode"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(load, line, cause):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 3: .*{cause}"):
        load(GOOD.encode() + b"\n" + line)


def test_named_columns(load):
    row = '{"prompt": "no", "q": "1+1", "a": 2}'
    (sample,) = load(row, input_key="q", label_key="a")
    assert (sample.prompt, sample.label, sample.metadata) == (
        "1+1",
        2,
        {"prompt": "no", "q": "1+1", "a": 2},
    )
    with pytest.raises(InputError, match=r"no column 'b' \(--label-key\)"):
        load(row, label_key="b")


def test_a_templates_date_never_changes(tiny):
    codec = Codec(ModelSource(tiny("llama")))
    codec.tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}"
    assert codec.render("x") == "26 Jul 2024"


def test_messages_in_a_cell_and_a_system_column(load):
    content = f'Prompt;Set 1\nprompt;label;system\n"{ASK}";2;hi\n'
    assert spelled(load(content, "a.csv")) == "<s>s:hi<eot>u:1+1<eot>A:"


def test_a_cell_keeps_its_indentation_unless_the_header_is_spaced_too(load):
    (sample,) = load("label,prompt\n 2,    return x \n", "a.csv")
    assert (sample.prompt, sample.label) == ("    return x ", "2")
    assert load('label, prompt\n2, "a, b"\n', "a.csv")[0].prompt == "a, b"


def test_only_a_tables_last_row_can_be_its_sums(load):
    assert len(load("prompt,label\ntotal,1\nx,1\n", "a.csv")) == 2


def test_template_settings(load):
    assert spelled(load(GOOD, system_prompt="hi")) == "<s>s:hi<eot>u:1+1<eot>A:"
    assert spelled(load(GOOD, apply_chat_template_kwargs={"opening": "B"})).endswith("B:")


@pytest.mark.parametrize("prompt", ["1+1", "<s>1+1"])
def test_plain_text_gets_one_bos(load, prompt):
    prompts = load(json.dumps({"prompt": prompt, "label": 2}), apply_chat_template=False)
    assert spelled(prompts) == "<s>1+1" and prompts[0].prompt_tokens[0] == BOS


def test_long_prompts_are_counted_and_never_cut(load):
    long = json.dumps({"prompt": "1" * 30, "label": 1})
    prompts = load(GOOD + long, rollout_max_prompt_len=9)
    assert len(prompts) == 1 and "left out 1 of over 9 tokens" in prompts.summary.description
    with pytest.raises(InputError, match="the shortest has 9 tokens"):
        load(GOOD + long, rollout_max_prompt_len=8)


@given(st.integers(1, 30), st.integers(0, 99), st.integers(0, 40), st.booleans())
def test_every_epoch_has_every_row_once_wherever_batches_end(count, seed, cut, shuffle):
    stream = Stream([Sample(label=row) for row in range(count)], shuffle=shuffle, seed=seed)
    drawn = [stream.row(index).label for index in range(cut + 3 * count)]
    epochs = [drawn[epoch * count : (epoch + 1) * count] for epoch in range(3)]
    assert all(sorted(epoch) == list(range(count)) for epoch in epochs)
    if count > 10:
        assert (epochs[0] != epochs[1]) == shuffle


def test_arithmetic_is_right_and_its_splits_share_no_numbers():
    pairs = {True: Counter(), False: Counter()}
    for held_out, seen in pairs.items():
        for row in arithmetic_rows(held_out=held_out):
            has, change = (
                int(word) for word in row["question"].replace(".", " ").split() if word.isdigit()
            )
            assert int(row["answer"]) == (
                has + change if "gets" in row["question"] else has - change
            )
            seen[frozenset((has, change))] += 1
    assert pairs[True].total() == 100 and len(pairs[True]) >= 8
    assert not pairs[True].keys() & pairs[False].keys()


ROWS = [{"question": 'a, "b";\né', "answer": "1,000"}, {"question": "2+2", "answer": "4"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


FORMS = {
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "b.json": json.dumps(ROWS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "numbers.jsonl": LINES.replace('"4"', "4.0").replace('"1,000"', "1000"),
    "unmarked.jsonl": LINES.encode("utf-16-le"),
    "c.parquet": parquet(ROWS),
    "d.csv": table(),
    "e.tsv": table("\t").encode("utf-16"),
    "semicolons.csv": table(";"),
    "titled.csv": "\ufeffQuestion\n\nExported today,\n" + table() + ",\n\n",
    "cased.csv": table(header=(" Question", "Ground Truth ")),
    "f.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_same_rows_in_any_form_give_the_same_samples(load, name):
    prompts, clean = load(FORMS[name], name), load(LINES)
    assert content_of(prompts) == content_of(clean)
    assert [sample.prompt for sample in prompts] == [row["question"] for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "prompt,label\nx,1\nx, y,2\n", "line 3: 3 fields under a header of 2"),
        ("a.csv", 'prompt,label\nx,1\n"x,2\ny,3\n', "line 3: unexpected end"),
        ("a.csv", "prompt;label\nx;1,5\n", "line 2: the label '1,5' is ambiguous"),
        ("a.csv", "prompt,label,Label\nx,1,2\n", "line 1: a column's name appears twice"),
        ("a.csv", "prompt;label\nx;1.250\n", "line 2: the label '1.250' is ambiguous"),
        ("a.jsonl", "// notes\n" + GOOD, "line 1: not valid JSON"),
        ("a.tsv", 'prompt\tlabel\n"Hi\t1\nx\t2\n5"\t3\n', "line 2: a quote opens"),
        ("a.jsonl", '{"instruction": "add", "input": "1", "label": 1}', "split over"),
        ("a.jsonl", '{"prompt": "x", "videos": ["a.mp4"], "label": 1}', "would not reach"),
        ("a.csv", "prompt,label\nx,1\nTotal,1\n", "line 3: 'Total' looks like .* sums"),
        ("a.csv", 'label,prompt\n1, "x"\n', "line 2: a space before a quote"),
        ("a.csv", "x,1\ny,2\n", "is a header"),
        ("a.json", '[\n{"prompt": "x", "label": 1},\n{"prompt": 1}]', "row 2: 'prompt' must be"),
        ("a.json", '[\n{"prompt": "x", "label": 1}\n', "not valid JSON"),
        ("a.jsonl", GOOD + '{"a":' * 70 + "1" + "}" * 70, "line 2: nested too deeply"),
        ("a.jsonl", GOOD + '{"prompt": "' + "x" * 2**24 + '"}', "line 2: over the limit"),
        (
            "a.jsonl",
            GOOD + json.dumps({"prompt": "x" * 300, "label": 1}),
            "line 2: a prompt of 306",
        ),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "truncated or damaged"),
        ("a.jsonl.gz", gzip.compress(b" " * 2**24) * 9, "the limit"),
        ("a.parquet", parquet(ROWS)[:-9], "truncated or damaged"),
        (
            "a.parquet",
            parquet([*ROWS, {"question": None}]),
            "row 3: the prompt in 'question' is empty",
        ),
        ("a.jsonl", "\n", "has no rows"),
    ],
    # Never the bytes: gzip stamps the time in them, and parallel workers must collect alike.
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_broken_file_is_named(load, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        load(content, name)


def test_folders_and_globs_with_differing_schemas(tiny, tmp_path):
    verl = {"prompt": ASK, "reward_model": {"ground_truth": "2"}, "extra_info": {"n": 1}}
    (tmp_path / "sub").mkdir()
    (tmp_path / "a.parquet").write_bytes(parquet([verl]))
    (tmp_path / "sub" / "b.parquet").write_bytes(parquet([{"question": "1+1", "answer": 2}]))
    (tmp_path / "README.md").write_text("notes")
    folder, pattern = (
        load_prompts(tiny, tmp_path),
        load_prompts(tiny, tmp_path / "**" / "*.parquet"),
    )
    assert content_of(folder) == content_of(pattern) == content_of(folder)[:1] * 2
    assert "README.md" in folder.summary.notes[0] and folder[0].metadata["extra_info"] == {"n": 1}
    with pytest.raises(InputError, match="no file matches"):
        load_prompts(tiny, tmp_path / "*.csv")


@given(st.lists(st.text("ab1é", min_size=1, max_size=60), max_size=8), st.integers(8, 70))
def test_the_quick_bound_leaves_out_what_tokenizing_would(tiny, tmp_path_factory, texts, limit):
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": text, "label": 1}) for text in ["1", *texts]))
    fitting = [sample for sample in load_prompts(tiny, path) if len(sample.prompt_tokens) <= limit]
    assert list(load_prompts(tiny, path, rollout_max_prompt_len=limit)) == fitting
