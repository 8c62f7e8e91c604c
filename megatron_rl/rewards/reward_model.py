"""`--reward-model`: a classifier scores each conversation, written in its own chat template."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.models.hub import find_folder
from megatron_rl.models.limits import LengthLimit
from megatron_rl.models.source import ModelSource
from megatron_rl.record import Record
from megatron_rl.rewards.classifier import Classifier, TokenIds
from megatron_rl.rewards.dialects import TrainingProgress
from megatron_rl.rewards.final_answer import split_thinking
from megatron_rl.rewards.inputs import GRADER, RewardInputBuilder
from megatron_rl.rewards.scores import Score, read_one
from megatron_rl.rows.messages import Message
from megatron_rl.runtime.ranks import Node
from megatron_rl.samples import Sample, SampleMixin, as_messages

_ASK, _ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
_TOOL_USE: list[Message] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "f", "tool_call_id": "call00001", "content": "c"},
]
_TEMPLATE_MEND = "give a copy of its folder a chat_template.jinja"


class RewardModel:
    """`settings` are the run's, and `policy` is the codec of the model that is trained."""

    def __init__(self, name: str, settings: Mapping[str, Any], policy: Codec, node: Node) -> None:
        """Collective. It reads no weights, so that every refusal is quick."""
        self._node, self._system_prompt = node, settings.get("system_prompt")
        self._input_builder = RewardInputBuilder(policy)
        with _naming_the_flag():
            source = ModelSource(name, node.once(lambda: find_folder(name)))
            dtype = torch.bfloat16 if settings.get("bf16") else torch.float32
            self._classifier, self._codec = Classifier(source, dtype), Codec(source)
            self._special_tokens = _special_tokens(policy, self._codec)
            self._check_template(bool(settings.get("tools") or settings.get("environment")))
        stated = LengthLimit("model_max_length", self._codec.tokenizer.model_max_length)
        self._limit = min(self._classifier.limit, stated, key=lambda limit: limit.tokens)

    def load(self) -> None:
        """Collective. One rank of each node downloads the weights."""
        with _naming_the_flag():
            self._node.once(self._codec.source.weight_files)
            self._classifier.load()

    def run(self, groups: Sequence[Sequence[Record]], _: TrainingProgress) -> list[Score]:
        """A batch stays within a group, so no layout or resume changes what shares it."""
        with _naming_the_flag():
            return [outcome for group in groups for outcome in self._score(group)]

    def _score(self, group: Sequence[Record]) -> list[Score]:
        read = list(map(self._read, group))
        scores = iter(self._classifier.score([one for one in read if isinstance(one, tuple)]))
        outcomes = [read_one(next(scores), None) if isinstance(x, tuple) else x for x in read]
        return [replace(one, details={"too_long": 0.0, **one.details}) for one in outcomes]

    def _read(self, record: Record) -> TokenIds | Score:
        """Returns the conversation's tokens, or why it cannot be scored."""
        item = self._input_builder.build(record, GRADER)
        # An episode's messages are what its policy saw, with any system prompt.
        asked = as_messages(item.asked) if item.turns else self._with_system(item.asked)
        try:
            tokens = self._encode([_with_thinking_apart(turn) for turn in (*asked, *item.replies)])
        except InputError as error:
            return Score(failure=f"cannot read a conversation: {error}")
        if len(tokens) <= self._limit.tokens:
            return tokens
        return Score(
            failure=f"got a conversation of {len(tokens):,} tokens, over its {self._limit.name} of "
            f"{self._limit.tokens:,}. None is cut, and rewards/reward_model/too_long/mean has "
            "their share; lower --rollout-max-response-len or --rollout-max-prompt-len",
            details={"too_long": 1.0},
            fault="limit",
        )

    def _with_system(self, prompt: str | list[Message]) -> list[Message]:
        (whole,) = SampleMixin.with_system_prompt([Sample(prompt=prompt)], self._system_prompt)
        return as_messages(whole.prompt)

    def _encode(self, messages: list[Message]) -> TokenIds:
        """The template writes every special token, so the tokenizer adds no second BOS."""
        messages = self._without_special_tokens(messages)
        try:
            self._codec.chat.check_shows(messages)
            text = self._codec.chat.render(messages)
        except InputError as error:  # That flag sets the policy's template, and not this one.
            raise InputError(str(error).removesuffix("; see --chat-template")) from None
        # A tool's result may hold half a surrogate pair, on which the tokenizer would raise.
        text = text.encode(errors="replace").decode()
        tokens = self._codec.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        self._codec.source.check_tokens(tokens, "the conversation")
        return tuple(tokens)

    def _without_special_tokens(self, value: Any) -> Any:
        """By spelling out the reward model's, a policy could end its turn and forge another."""
        if isinstance(value, Mapping):
            return dict(map(self._without_special_tokens, map(list, value.items())))
        if isinstance(value, list):
            return list(map(self._without_special_tokens, value))
        while isinstance(value, str) and self._special_tokens.search(value):
            value = self._special_tokens.sub("", value)  # What is left may spell another.
        return value

    def _check_template(self, has_tools: bool) -> None:
        tokenizer, name = self._codec.tokenizer, self._codec.source.name
        if tokenizer.chat_template is None:
            raise InputError(
                f"{name} has no chat template; {_TEMPLATE_MEND} in the form that it was trained on"
            )
        try:
            tokens = self._encode([*self._with_system([_ASK]), *_TOOL_USE * has_tools, _ANSWER])
        except InputError as error:
            raise InputError(
                f"{name} cannot read this run's conversations: {error}; {_TEMPLATE_MEND} that can"
            ) from None
        if tokenizer.encode("a")[:1] == [tokenizer.cls_token_id] != [tokens[0]]:
            raise InputError(
                f"{name} scores its first token, {tokenizer.cls_token}, which its chat template "
                "does not write; start the template with {{ cls_token }}"
            )


def _with_thinking_apart(message: Message) -> Message:
    """The reward model's template then writes the thinking in its own way, or leaves it out."""
    if message["role"] != "assistant" or not isinstance(message.get("content"), str):
        return message
    thinking, reply = split_thinking(message["content"])
    if thinking is None:
        return message | {"content": reply}
    return message | {"reasoning_content": thinking.strip(), "content": (reply or "").lstrip()}


def _special_tokens(*codecs: Codec) -> re.Pattern[str]:
    added = (token for codec in codecs for token in codec.added_tokens.values())
    texts = {token.content for token in added if token.special and token.content.strip()}
    longest_first = sorted(texts, key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


@contextmanager
def _naming_the_flag() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"--reward-model: {str(error).removeprefix('--hf-checkpoint ')}") from None
