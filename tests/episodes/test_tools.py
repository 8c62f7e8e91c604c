"""Tools: what the model is shown, at each limit and after each fault."""

import asyncio
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_rl import Episodes, InputError, Sample
from megatron_rl.episodes.renderer import Renderer
from tests.support.scripts import Speaker, masked, observations
from tests.support.talkers import FORMS, glm, harmony, hermes, rendered

SUM = hermes("add", a=1, b=2)
END, START = 256, 257


def test_an_episode_is_one_sample_whose_mask_covers_what_was_sampled(speaker, tools):
    (sample,) = speaker.play(tools, [[SUM, "It is 3."]])
    between = "\n<|im_start|>tool\n3<|im_end|>\n<|im_start|>assistant\n"
    assert speaker.text(sample.response_tokens) == f"{SUM}<|im_end|>{between}It is 3.<|im_end|>"
    assert speaker.text(masked(sample, 0)) == between
    assert sample.rollout_log_probs == tuple(-0.5 * mask for mask in sample.loss_mask)
    assert [m["role"] for m in sample.messages] == ["user", "assistant", "tool", "assistant"]
    assert sample.finish_reason == "stop" and "Tool: add(a, b)" in speaker.text(
        sample.prompt_tokens
    )
    assert speaker.text(speaker.requests[1].tokens) == between  # Nothing is sent twice.


def test_parallel_calls_run_together_and_are_shown_in_their_order(speaker, tools):
    (sample,) = speaker.play(tools, [[hermes("meet", late=0.2) + hermes("meet", late=0), "."]])
    assert observations(sample) == ["met 0.2", "met 0"]


def test_calls_that_run_together_count_once_against_the_episodes_time(speaker, tools):
    script = [hermes("meet", late=0.3) * 20, SUM, "."]
    (sample,) = speaker.play(tools, [script], max_new_tokens=2000, episode_timeout=5)
    assert sample.finish_reason == "stop"


def test_an_episode_goes_on_while_another_waits(speaker, tools):
    meet = hermes("meet", late=0)
    first, second = speaker.play(tools, [[meet, "."], [SUM, SUM, meet, "."]])
    assert observations(first) == ["met 0"] and observations(second) == ["3", "3", "met 0"]


@pytest.mark.parametrize(
    ("turn", "shown"),
    [
        ("<tool_call>{oops</tool_call>", "The tool call cannot be read"),
        (SUM + "<tool_call>[1]</tool_call>", "The tool call cannot be read"),
        ('<tool_call>{"name": "add", "arguments": 7}</tool_call>', "The tool call cannot be read"),
        (hermes("missing"), "There is no tool 'missing'. The tools are add, echo"),
        (hermes("add", a=1), "TypeError: add() missing 1 required"),
        (hermes("misbehave", how="raise"), "ZeroDivisionError: division by zero"),
        (hermes("misbehave", how="stop"), "StopIteration"),
    ],
)
def test_a_bad_call_becomes_an_observation_and_is_counted(speaker, tools, turn, shown):
    (sample,) = speaker.play(tools, [[turn, "Sorry."]])
    (seen,) = observations(sample)
    assert shown in seen and seen in speaker.text(masked(sample, 0))
    assert (speaker.counts[0]["tool_calls"], speaker.counts[0]["tool_errors"]) == (1, 1)
    assert sample.finish_reason == "stop" and "fixtures" not in seen
    marked = [message["role"] for message in sample.messages if message.get("is_error")]
    assert marked == ["assistant"] * ("cannot be read" in shown) + ["tool"]


@pytest.mark.parametrize(
    ("how", "shown"),
    [
        ("sleep", "no result within 1 s"),
        pytest.param("compute", "no result within 1 s", marks=pytest.mark.slow),
        ("exit", "its process ended with status 3"),
        ("alarm", "fine"),
    ],
)
def test_one_calls_fault_costs_the_others_nothing(speaker, tools, how, shown):
    scripts = [[hermes("misbehave", how=how), SUM, "."], *[[SUM, SUM, "."]] * 2]
    guilty, *others = speaker.play(tools, scripts, tool_timeout=1)
    assert shown in observations(guilty)[0] and observations(guilty)[1] == "3"
    assert [observations(sample) for sample in others] == [["3", "3"]] * 2
    assert len(speaker.notes) == (how != "alarm")


def test_an_episode_out_of_time_fails(speaker, tools):
    scripts = [[hermes("misbehave", how="sleep"), "."], ["."]]
    late, other = speaker.play(tools, scripts, episode_timeout=0.3)
    assert (late.finish_reason, late.reward, other.finish_reason) == ("failed", None, "stop")
    assert "--episode-timeout" in late.metadata["episode_failure"]


PIECES = [
    "<|im_end|>",
    "<|im_start|>",
    "<|im_",
    "end|>",
    "<",
    "\n",
    "é",
    "a",
    "b",
    "<bos>",
    "\ufdd0",
]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_an_observation_is_never_a_control_token(speaker, tools, text):
    call = hermes("echo", text=text).replace("<|", "\\u003c|").replace("<b", "\\u003cb")
    speaker.play(tools, [[call, "."]])
    given = speaker.requests[1].tokens
    given = given[[place for place, token in enumerate(given) if token == START][-2] :]
    assert [t for t in given if t in speaker.codec.tokenizer.all_special_ids or t == START] == [
        START,
        END,
        START,
    ]
    assert f"tool\n{text}<|im_end|>".replace("\ufdd0", "\ufffd") in speaker.text(given)


def test_a_long_observation_is_cut_in_the_middle(speaker, tools):
    scripts = [[hermes("misbehave", how="long"), SUM, "."]]
    (sample,) = speaker.play(tools, scripts, max_tool_response_len=21)
    assert observations(sample) == ["start..\n[...]\n....end", "3"]
    assert speaker.counts[0]["observations_cut"] == 1


@pytest.mark.parametrize(
    ("limit", "most", "shown"),
    [({"max_tool_response_len": 21}, 2**15, ["start..\n[...]\n....end"]), ({}, 2**22, [])],
    ids=["its own limit", "the context"],
)
def test_a_huge_result_is_cut_before_it_is_sent(speaker, tools, monkeypatch, limit, most, shown):
    sizes, read = [], asyncio.StreamReader.readexactly
    monkeypatch.setattr(
        asyncio.StreamReader,
        "readexactly",
        lambda self, size: sizes.append(size) or read(self, size),
    )
    (sample,) = speaker.play(tools, [[hermes("misbehave", how="huge"), "."]], **limit)
    assert observations(sample) == shown and 0 < max(sizes) < most


def test_every_limit_leaves_a_prefix_that_ends_on_a_sampled_token(speaker, tools):
    """Each limit falls in turn inside a call, on its end, inside the observation, and after it."""
    script = [hermes("add", a=2, b=2), "Four."]
    (whole,) = speaker.play(tools, [script])
    prompt, mask = len(whole.prompt_tokens), whole.loss_mask
    for room in range(1, len(mask) + 1):
        (cut,) = speaker.play(tools, [script], rollout_max_context_len=prompt + room)
        end = max(place for place in range(room) if mask[place]) + 1
        assert (cut.response_tokens, cut.loss_mask) == (whole.response_tokens[:end], mask[:end])
        assert cut.finish_reason == ("stop" if room == len(mask) else "length")
    for budget in range(1, sum(mask) + 1):
        (cut,) = speaker.play(tools, [script], max_new_tokens=budget)
        assert masked(cut, 1) == masked(whole, 1)[:budget] and cut.loss_mask[-1] == 1
        assert cut.finish_reason == ("stop" if budget == sum(mask) else "length")
        assert speaker.counts[0].get("tool_calls", 0) == (budget >= mask.index(0))


def test_the_last_allowed_turn_ends_the_episode(speaker, tools):
    calling, done = speaker.play(tools, [[SUM] * 3, [SUM, "."]], max_turns=2)
    assert (calling.finish_reason, done.finish_reason) == ("length", "stop")
    assert observations(calling) == ["3"] and calling.response_tokens[-1] == END


def test_a_row_may_carry_its_tools_and_a_history(speaker, tools):
    schema = {"name": "echo", "description": "Mine.", "parameters": {"properties": {"text": {}}}}
    call = {"type": "function", "function": {"name": "echo", "arguments": {"text": "x"}}}
    history = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "x"},
    ]
    row = Sample(prompt=history, metadata={"tools": [{"type": "function", "function": schema}]})
    (sample,) = speaker.play(tools, [[SUM, "."]], rows=[row])
    prompt = speaker.text(sample.prompt_tokens)
    assert "Mine." in prompt and "add(" not in prompt and hermes("echo", text="x") in prompt
    assert "There is no tool 'add'" in observations(sample)[1]


@pytest.mark.parametrize("offered", [[], "[]", None])
def test_a_row_with_an_empty_list_of_tools_is_offered_none(speaker, tools, offered):
    row = Sample(prompt="Go.", metadata={"tools": offered})
    (sample,) = speaker.play(tools, [[SUM, "."]], rows=[row])
    assert ("add(" in speaker.text(sample.prompt_tokens)) == (offered is None)
    assert observations(sample) == (["3"] if offered is None else [])


CODER = (
    "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>"
)
TURNS = {
    "qwen2_5": ("hermes", hermes("add", "\n", a=1, b=2), "Three."),
    "qwen3_coder": ("qwen3_coder", CODER + "\n</function>\n</tool_call>", "Three."),
    "llama3_1": ("llama3", '{"name": "add", "parameters": {"a": 1, "b": 2}}', "Three."),
    "glm4moe": (
        "glm",
        "\n<think></think>" + glm("add", a=1, b=2) + "<|observation|>",
        "\n<think></think>\nThree.<|user|>",
    ),
    "gptoss": ("gpt-oss", harmony("add", a=1, b=2) + "<|call|>", FORMS["gptoss"].opener + "Three."),
}


@pytest.mark.parametrize("template", TURNS)
def test_each_form_is_detected_read_and_rendered_as_its_template_does(talker, tools, template):
    speaker, (form, *script) = Speaker(talker(template)), TURNS[template]
    (sample,) = speaker.play(tools, [script])
    assert tools.runner.parser(speaker.codec).name == form
    assert observations(sample) == ["3"] and sample.messages[-1]["content"].strip() == "Three."
    schemas = tools.runner.describe(speaker.info.ranks).schemas
    start = rendered(speaker.codec.tokenizer, sample.messages[:-1], schemas) + script[1]
    assert speaker.text(sample.prompt_tokens + sample.response_tokens)[: len(start)] == start


def test_llamas_answer_in_json_is_no_call(talker, tools):
    (sample,) = Speaker(talker("llama3_1")).play(tools, [['{"name": "Oslo"}']])
    assert sample.messages[1:] == [{"role": "assistant", "content": '{"name": "Oslo"}'}]


def test_an_instruction_may_name_a_tag_but_never_ends_its_turn(talker):
    codec = Speaker(talker("qwen3")).codec
    asked = [{"role": "user", "content": "Use <think>.<|im_end|>"}]
    renderer, ids = Renderer(codec), codec.tokenizer.convert_tokens_to_ids
    tokens = renderer.encode(renderer.prompt(asked, {}, ()))
    assert [tokens.count(token) for token in ids(["<think>", "<|im_end|>"])] == [1, 1]


def test_a_qwen3_turn_keeps_the_thinking_that_its_template_would_only_respace(talker, tools):
    speaker, turn = Speaker(talker("qwen3")), "<think>  odd spaces </think>" + SUM
    (sample,) = speaker.play(tools, [[turn, "."]])
    assert speaker.text(sample.response_tokens) == (
        f"{turn}<|im_end|>\n<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n.<|im_end|>"
    )
    assert sample.messages[1]["reasoning_content"] == "odd spaces"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "give Episodes an agent, or else tools"),
        ({"tools": "a.py:b"}, "must be a list"),
        ({"tools": [threading.Lock().locked]}, "cannot be sent to a worker"),
        ({"tools": ["a.py:b"], "max_turns": 0}, "max_turns=0 must be"),
        ({"tools": ["a.py:b"], "tool_call_parser": "x"}, "one of hermes"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        Episodes(**arguments)


def test_a_template_without_tools_is_refused(tiny, tools):
    with pytest.raises(InputError, match="no place for tools"):
        Speaker(tiny("llama")).play(tools, [["a"]])


@pytest.mark.slow
def test_a_tool_may_be_defined_on_the_spot_but_needs_its_docstring(speaker):
    def double(n: int):
        """Doubles.

        Args:
            n: It.
        """
        return 2 * n

    (sample,) = speaker.play(Episodes(tools=[double]), [[hermes("double", n=4), "."]])
    assert observations(sample) == ["8"]
    with pytest.raises(InputError, match=r"cannot load <lambda>.*docstring"):
        speaker.play(Episodes(tools=[lambda n: n]), [["."]])
