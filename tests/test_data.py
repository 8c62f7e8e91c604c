import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError, Sample
from megatron_rl.config import DataConfig
from megatron_rl.data.arithmetic import arithmetic_rows
from megatron_rl.data.prompts import load_prompts
from megatron_rl.data.stream import Stream
from megatron_rl.hub.codec import Codec
from megatron_rl.hub.source import ModelSource
from megatron_rl.rewards.graders import GRADERS
from tests.support.tiny import BOS, TOKENS

ASK = [{"role": "user", "content": "1+1"}]
GOOD = '{"prompt": "1+1", "label": "2"}\n'


@pytest.fixture
def load(tiny, tmp_path):
    def run(content, **settings):
        path, config = tmp_path / "rows.jsonl", DataConfig(**settings)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        codec = Codec(
            ModelSource(tiny("llama")),
            apply_chat_template=config.apply_chat_template,
            template_kwargs=config.apply_chat_template_kwargs,
        )
        return load_prompts([str(path)], config, codec, GRADERS["gsm8k"].read_label)

    return run


def spelled(prompts):
    return "".join(TOKENS[token] for token in prompts.prompts[0].prompt_tokens)


@pytest.mark.parametrize(
    "row",
    [
        {"question": "1+1", "answer": "one and one\n#### 2"},
        {"prompt": ASK, "reward_model": {"style": "rule", "ground_truth": "2"}, "data_source": "x"},
        {"input": "1+1", "label": 2, "metadata": {}},
        {"messages": [*ASK, {"role": "assistant", "content": "2"}], "solution": "2"},
    ],
)
def test_row_formats_give_the_same_tokens(load, row):
    prompts = load(json.dumps(row))
    assert spelled(prompts) == "<s>u:1+1<eot>A:"
    assert GRADERS["gsm8k"].read_label(prompts.prompts[0].label) == 2


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{GOOD}\ufeff{GOOD}",
        f"\n{GOOD} \n{GOOD}\n".replace("\n", "\r\n"),
        (GOOD * 2).encode("utf-16"),
    ],
)
def test_files_as_editors_save_them(load, content):
    assert load(content).prompts == load(GOOD * 2).prompts


def test_a_line_separator_inside_a_string_does_not_end_the_row(load):
    assert load('{"prompt": "a\u2028b", "label": 1}').prompts[0].prompt == "a\u2028b"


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
        (b'{"prompt": "caf\xe9"}', "not utf-8"),
        (b'{"prompt": "\\ud800", "label": 1}', "not valid Unicode"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(load, line, cause):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 3: .*{cause}"):
        load(GOOD.encode() + b"\n" + line)


def test_named_columns(load):
    row = '{"prompt": "no", "q": "1+1", "a": 2}'
    (sample,) = load(row, input_key="q", label_key="a").prompts
    assert (sample.prompt, sample.label, sample.metadata) == ("1+1", 2, {"prompt": "no"})
    with pytest.raises(InputError, match=r"no column 'b' \(--label-key\)"):
        load(row, label_key="b")


def test_template_settings(load):
    assert spelled(load(GOOD, system_prompt="hi")) == "<s>s:hi<eot>u:1+1<eot>A:"
    assert spelled(load(GOOD, apply_chat_template_kwargs={"opening": "B"})).endswith("B:")


@pytest.mark.parametrize("prompt", ["1+1", "<s>1+1"])
def test_plain_text_gets_one_bos(load, prompt):
    prompts = load(json.dumps({"prompt": prompt, "label": 2}), apply_chat_template=False)
    assert spelled(prompts) == "<s>1+1" and prompts.prompts[0].prompt_tokens[0] == BOS


def test_long_prompts_are_counted_and_never_cut(load):
    long = json.dumps({"prompt": "1" * 30, "label": 1})
    prompts = load(GOOD + long, rollout_max_prompt_len=9)
    assert len(prompts.prompts) == 1 and "left out 1 of over 9 tokens" in prompts.description
    with pytest.raises(InputError, match="the shortest has 9 tokens"):
        load(GOOD + long, rollout_max_prompt_len=8)


@given(st.integers(1, 30), st.integers(0, 99), st.integers(0, 40), st.booleans())
def test_every_epoch_has_every_row_once_wherever_batches_end(count, seed, cut, shuffle):
    stream = Stream([Sample(label=row) for row in range(count)], shuffle=shuffle, seed=seed)
    drawn = [sample.label for sample in stream.take(0, cut) + stream.take(cut, 3 * count)]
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
