"""What graders and TRL's own functions get of a turn that thinks, under real chat templates."""

import re

import pytest

from megatron_rl import Sample
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.record import Record
from megatron_rl.rewards.final_answer import split_thinking
from megatron_rl.rewards.graders import GRADERS
from megatron_rl.rewards.inputs import GRADER, RewardInputBuilder
from tests.support.rewards import codec, samples_of, score, suite
from tests.support.talkers import template_of
from tests.support.tiny import save_byte_tokenizer

think_format_reward = pytest.importorskip("trl.rewards").think_format_reward

ASK = [{"role": "user", "content": "Go."}]
THOUGHT = r"Is it \boxed{7}?"
TOKEN = re.compile(r"<\|\w+\|?>|<\w+\|>|</?think>|\[/?THINK\]")


def sampled(folder, template, end):
    """Returns the template's own turn, whole and cut in its thinking. Every mark is special."""
    source = template_of(template)
    save_byte_tokenizer(folder, source, [end, *sorted(set(TOKEN.findall(source)) - {end})])
    own = Codec(ModelSource(folder), template_kwargs={"enable_thinking": True})
    turn = {"role": "assistant", "content": "9", "reasoning_content": THOUGHT}
    prompt, whole = own.render(ASK), own.chat.render([*ASK, turn])
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt).partition(end)[0]
    samples = []
    for response in (text + end, text[: text.index(THOUGHT)] + THOUGHT):
        tokens = tuple(own.tokenizer.encode(response))
        given = {"prompt_tokens": own.encode(ASK), "response_tokens": tokens}
        samples.append(Sample(prompt=ASK, response=own.decode(tokens), **given))
    return RewardInputBuilder(own), samples


@pytest.mark.parametrize(
    ("template", "end"),
    [
        ("qwen3", "<|im_end|>"),
        ("qwen3_thinking_2507", "<|im_end|>"),
        ("qwen3_5_think", "<|im_end|>"),
        ("glm4_7", "<|user|>"),
        ("gptoss", "<|return|>"),
        ("gemma4_v10", "<turn|>"),
        ("mistral_medium_3_5", "</s>"),
        ("muse_glimmer", "<|eot|>"),
        ("inkling", "<|content_model_end_sampling|>"),
    ],
)
def test_thinking_stays_apart_from_the_reply(tmp_path, template, end):
    texts, samples = sampled(tmp_path, template, end)
    whole, cut = (texts.build(Record.of(sample), GRADER).response for sample in samples)
    assert [part.strip() for part in split_thinking(whole)] == [THOUGHT, "9"]
    for grade in GRADERS.values():
        assert [grade(whole, "9"), grade(whole, "7"), grade(cut, "7")] == [1, 0, 0]
    completions = [
        [{"content": texts.build(Record.of(sample), "trl").response}] for sample in samples
    ]
    assert think_format_reward(completions) == [1, 0]


def test_trls_format_reward_sees_the_tag_that_the_template_opened():
    rewards = suite("trl.rewards.think_format_reward")
    responses = ["hm</think>4", "hm…", "<think>hm</think>4"]
    assert score(rewards, responses, opening="<think>\n")[0] == [1, 0, 0]
    assert score(rewards, responses)[0] == [0, 0, 1]
    assert score(rewards, ["4"], opening="<think>\n\n</think>\n\n")[0] == [0]


def test_a_tag_in_a_prompt_without_a_template_is_the_functions_to_add(monkeypatch):
    (sample,) = samples_of(["hm</think>4"], opening="<think>")
    monkeypatch.setattr(codec(), "applies_chat_template", False)
    assert RewardInputBuilder(codec()).build(Record.of(sample), "trl").response == "hm</think>4"


def test_a_reply_without_thinking_loses_its_channel():
    assert split_thinking("<|channel|>final<|message|>Hello.") == (None, "Hello.")
