"""Tiny random models that call tools, under real chat templates.

A whole call is one token. Four dimensions of the hidden state say what kind of token came last, and
so which kinds may follow. All else is random, so each log-prob still depends on the whole context.
"""

import json
import re
from copy import deepcopy
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support.paths import ROOT
from tests.support.tiny import FAMILIES, SHAPE, save_byte_tokenizer

EXAMPLE_TEMPLATE = ROOT / "examples/calculator/template.jinja"
OTHER, OPENER, WORD, CALL = range(4)


def hermes(name, gap="", **arguments):
    return f"<tool_call>{gap}{json.dumps({'name': name, 'arguments': arguments})}{gap}</tool_call>"


def glm(name, **arguments):
    pairs = (f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in arguments.items())
    return f"\n<tool_call>{name}\n{''.join(pairs)}</tool_call>"


def harmony(name, **arguments):
    return f" to=functions.{name}<|channel|>commentary json<|message|>{json.dumps(arguments)}"


@dataclass(frozen=True)
class Form:
    special: tuple
    calls: tuple
    word_end: str = "<|im_end|>"
    call_end: str = "<|im_end|>"
    opener: str = ""
    added: tuple = ()


QWEN = Form(
    ("<|im_end|>", "<|im_start|>", "<|endoftext|>"),
    (
        hermes("add", "\n", a=1, b=2),
        hermes("add", "\n", a=30, b=4),
        hermes("echo", "\n", text="x") + "\n" + hermes("add", "\n", a=5, b=6),
    ),
    added=("<tool_call>", "</tool_call>", "<tool_response>", "<think>", "</think>"),
)
NO_THOUGHT = "\n<think></think>"
FORMS = {
    "example": Form(
        QWEN.special,
        (
            hermes("add", a=1, b=2),
            hermes("add", a=30, b=4),
            hermes("echo", text="x") + hermes("add", a=5, b=6),
            hermes("missing"),
            "<tool_call>{oops</tool_call>",
        ),
        added=("ab",),
    ),
    "qwen2_5": QWEN,
    "qwen3": replace(QWEN, opener="<think>\nhm\n</think>\n\n"),
    "glm4moe": Form(
        ("<|endoftext|>", "<|user|>", "<|observation|>", "<|assistant|>", "<|system|>", "<sop>"),
        (
            NO_THOUGHT + glm("add", a=1, b=2),
            NO_THOUGHT + glm("add", a=30, b=4),
            NO_THOUGHT + glm("echo", text="x") + glm("add", a=5, b=6),
        ),
        word_end="<|user|>",
        call_end="<|observation|>",
        opener=NO_THOUGHT + "\n",
    ),
    "gptoss": Form(
        ("<|return|>", "<|call|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>"),
        (harmony("add", a=1, b=2), harmony("add", a=30, b=4), harmony("echo", text="x")),
        word_end="<|return|>",
        call_end="<|call|>",
        opener="<|channel|>final<|message|>",
    ),
}
FORMS["qwen3_coder"] = QWEN
# For an agent that requires a call, and so gives each turn the opening of one.
FORMS["opened"] = Form(
    QWEN.special,
    tuple(
        call.removeprefix('<tool_call>{"name": "')
        for call in (hermes("add", a=1, b=2), hermes("final_answer", answer="3"))
    ),
)
FORMS["llama3_1"] = Form(
    ("<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"),
    (),
    word_end="<|eot_id|>",
    call_end="<|eom_id|>",
)


def template_of(name):
    """TRL ships copies of the published templates."""
    if name in ("example", "opened"):
        return EXAMPLE_TEMPLATE.read_text()
    if not (trl := find_spec("trl")):
        pytest.skip("needs trl, for its chat templates")
    return (Path(trl.origin).with_name("chat_templates") / f"{name}.jinja").read_text()


def rendered(tokenizer, messages, tools):
    """By transformers alone, on a run's fixed date, and without the `return` that servers drop."""
    tools = deepcopy(tools)
    for tool in tools:
        tool["function"].pop("return", None)
    text = tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, tokenize=False
    )
    return re.sub(r"(?<=Current date: )[\d-]+", "2024-07-26", text)


def save_talker(folder, name, family=None, changes=()):
    form = FORMS[name]
    openers = [form.opener] if form.opener else []
    save_byte_tokenizer(
        folder, template_of(name), form.special, [*form.added, *form.calls, *openers]
    )
    ids = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids
    words, calls, openers = ids(["a", "b"]), ids(list(form.calls)), ids(openers)
    shape = {"vocab_size": 320, "max_position_embeddings": 4096, "eos_token_id": 256}
    settings = SHAPE | FAMILIES.get(family, {"model_type": "llama"}) | shape | dict(changes)
    settings = deepcopy(settings | {"tie_word_embeddings": False})
    if "final_logit_softcapping" in settings:  # A low cap would leave every token likely.
        settings["final_logit_softcapping"] = 30.0
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    followers = {
        OTHER: calls + (openers or words),
        OPENER: words,
        WORD: [*words, ids(form.word_end)],
        CALL: [ids(form.call_end)],
    }
    kinds = torch.full([320], OTHER)
    kinds[openers], kinds[words], kinds[calls] = OPENER, WORD, CALL
    set_weights(model, kinds, followers)
    model.generation_config.eos_token_id = sorted({256, ids(form.word_end), ids(form.call_end)})
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def set_weights(model, kinds, followers):
    for name, parameter in model.named_parameters():
        parameter.normal_(1.0 if "norm" in name else 0.0, 0.1)
        if re.search("o_proj|out_proj|down_proj", name) and parameter.dim() > 1:
            parameter[..., :4, :] = 0
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    embedding.normal_()
    embedding[:, :4] = 12 * torch.eye(4)[kinds]
    head[:, :4] = -4  # The likely logits stay near 0, where fp32 is finest.
    for kind, tokens in followers.items():
        head[tokens, kind] = 0
