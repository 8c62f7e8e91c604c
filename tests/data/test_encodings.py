"""Text files are read in their own encoding, or refused with the flag that names it."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError
from megatron_rl.config.flags import parse_flags
from megatron_rl.data.text_files import TextFile
from megatron_rl.planning.planner import make_outline
from megatron_rl.planning.preflight import Machine
from tests.support.rows import marked_demonstration

TEXTS = {
    "cp1251": "Сколько будет два плюс два? Ответьте одним числом и объясните решение.",
    "mac_roman": "Quelle est la durée de la fête à Noël? Répondez en français, s'il vous plaît.",
    "cp1252": "Léa a acheté trois gâteaux à 2 € pièce. Combien a-t-elle dépensé cet été?",
    "gbk": "小明有三个苹果。他又买了两个。现在他一共有多少个苹果。请回答。",
    "shift_jis": "りんごが三つあります。二つ買うと、全部でいくつになりますか。",
    "utf-16": "Сколько?",
    "utf-16-be": "How many?",
    "utf-32": "How many?",
    "utf-8-sig": "Сколько?",
}
FILLER = "What is one and one?\n"
NOISE = bytes(range(256))


def lines(*prompts):
    rows = ({"prompt": prompt, "label": 1, "response": "1"} for prompt in prompts)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def text_of(path, content):
    path.write_bytes(content)
    return "".join(TextFile.of(path, print, None).lines())


@pytest.mark.parametrize("encoding", TEXTS)
def test_data_a_config_and_a_template_in_any_encoding(load, tiny, tmp_path, encoding):
    text, is_guessed = TEXTS[encoding], not encoding.startswith("utf")
    table = gzip.compress(f"prompt,label\n{text.replace(',', '')},1\n".encode(encoding))
    assert load(table, "a.csv.gz")[0].prompt == text.replace(",", "")
    prompts = load(lines(text).encode(encoding))
    assert prompts[0].prompt == text
    assert ("--data-encoding" in str(prompts.summary.notes)) == is_guessed

    (tmp_path / "run.yaml").write_bytes(f"system-prompt: {text}\n".encode(encoding))
    config = parse_flags(["--config", str(tmp_path / "run.yaml")])
    assert config.data.system_prompt == text
    assert ("--data-encoding" in str(config.origin.notes)) == is_guessed
    assert template_of(tiny, tmp_path, text, encoding) == text


def template_of(tiny, tmp_path, text, encoding, *flags):
    (tmp_path / "t.jinja").write_bytes(f"{text}{{{{ '' }}}}".encode(encoding))
    flags += ("--hf-checkpoint", tiny("llama"), "--chat-template", tmp_path / "t.jinja")
    flags += ("--prompt-data", "builtin:arithmetic", "--train-iters", 1)
    flags += ("--rollout-max-response-len", 8)
    return make_outline(list(map(str, flags)), 1, Machine.here()).codec.render("x")


def test_what_chardet_cannot_tell_is_refused(load, tmp_path):
    with pytest.raises(InputError, match=r"rows\.jsonl: its encoding cannot .* --data-encoding"):
        load(NOISE)
    (tmp_path / "run.yaml").write_bytes(NOISE)
    with pytest.raises(InputError, match=r"run\.yaml: its encoding cannot .* --data-encoding"):
        parse_flags(["--config", str(tmp_path / "run.yaml")])


def test_a_confidence_of_0_is_a_refusal(load, monkeypatch):
    monkeypatch.setattr("chardet.detect", lambda *_, **__: {"encoding": "cp437", "confidence": 0.0})
    content = lines("é").encode("cp1252")
    with pytest.raises(InputError, match="--data-encoding"):
        load(content)
    assert load(content, data_encoding="cp1252")[0].prompt == "é"


def test_the_flag_overrides_chardet(load, tiny, tmp_path):
    content = lines("£5").encode("cp850")
    assert load(content)[0].prompt != "£5"
    assert load(content, data_encoding="cp850")[0].prompt == "£5"
    with pytest.raises(InputError, match=r"line 2: not utf-8 text; .* --data-encoding"):
        load(lines("1").encode() + content, data_encoding="utf-8")
    with pytest.raises(InputError, match=r"cannot read .*rows\.jsonl .* --data-encoding"):
        load(content, data_encoding="utf-32")
    (tmp_path / "e.csv").write_bytes("prompt,response\n1,2\n".encode("cp037"))
    assert marked_demonstration(tiny, tmp_path / "e.csv", data_encoding="cp037").endswith(
        "[2<eot>]"
    )
    for unknown in ("klingon", "base64"):
        with pytest.raises(InputError, match="an encoding that Python knows"):
            parse_flags(["--data-encoding", unknown])


@pytest.mark.parametrize("encoding", ["cp850", "utf-8"])
def test_the_flag_serves_a_config_and_a_template_unless_they_are_unicode(tiny, tmp_path, encoding):
    (tmp_path / "run.yaml").write_bytes("system-prompt: £5\n".encode(encoding))
    flags = ["--data-encoding", "cp850", "--config", str(tmp_path / "run.yaml")]
    assert parse_flags(flags).data.system_prompt == "£5"
    assert template_of(tiny, tmp_path, "£5", encoding, *flags[:2]) == "£5"


# chardet takes the first three for HZ, UTF-7 and ISO-2022, and control characters for binary data.
TRAPS = ["~{ab~} ", " +AGEAYgBj- ", "\x1b$B0!\x1b(B", "\x1b[31m\x01", "a\0", '<meta charset="gbk">']


@given(
    st.lists(st.sampled_from(TRAPS), max_size=3),
    st.sampled_from([0, 48, 49, 20_000]),
    st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), max_size=9),
)
def test_utf8_is_never_misread(tmp_path_factory, traps, fillers, end):
    text = FILLER + "".join(traps) + FILLER * fillers + end
    assert text_of(tmp_path_factory.mktemp("text") / "a", text.encode()) == text


@pytest.mark.parametrize("place", [1023, 200_000 - 1, 2**24 - 1, 2**24 + 5000])
def test_utf8_whose_first_accent_comes_late(tmp_path, place):
    text = (FILLER * (place // len(FILLER) + 1))[:place] + "é€\n"
    assert text_of(tmp_path / "a", text.encode()) == text


def test_a_code_page_that_comes_late_is_found_or_refused(tmp_path):
    text = FILLER * 50_000 + f"{TEXTS['cp1251']}\n" * 20
    assert text_of(tmp_path / "a", text.encode("cp1251")) == text
    with pytest.raises(InputError, match=r"line 850001: not utf-8 text; .* --data-encoding"):
        text_of(tmp_path / "a", (FILLER * 800_000 + text).encode("cp1251"))
