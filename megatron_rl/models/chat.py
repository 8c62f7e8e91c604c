"""A model's chat template, given messages in the form that it was written for."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any, Literal

from megatron_rl.errors import InputError
from megatron_rl.models.tool_use import Options, ToolUse
from megatron_rl.rows.image_marks import as_parts, marked_in
from megatron_rl.rows.images import Image
from megatron_rl.rows.messages import (
    REASONING_KEYS,
    SYSTEM_ROLES,
    Message,
    reasoning_of,
    tool_calls_of,
)
from megatron_rl.util.text import counted, excerpt

# Stands in for a message's text, to see where the template puts that. No filter changes it.
MARK = "zq7mark7qz"
PromptEnding = Literal["closed", "new turn", "open turn"]

_CUT_TAG = re.compile(r"<[^<>\s]*\Z")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DEVELOPER = re.compile(r"""(["'])developer\1""")
_NUMBERED_MARK = re.compile(rf"{MARK}(?:\d+x)+")
_TEMPLATE_DATE = datetime(2024, 7, 26)


class ChatTemplate:
    """`placeholder` is the token that the template writes for an image."""

    def __init__(
        self, tokenizer: Any, model_name: str, defaults: Options, placeholder: str | None = None
    ) -> None:
        self._placeholder = placeholder
        self._tokenizer, self._model_name, self.defaults = tokenizer, model_name, dict(defaults)
        self._tool_use = ToolUse(self._apply_trial, self.source)

    def render(
        self,
        messages: Sequence[Message],
        options: Options | None = None,
        ending: PromptEnding = "closed",
    ) -> str:
        messages = self._with_known_roles(messages, options)
        adapted = [self._adapted(message) for message in messages]
        adapted, options = self._tool_use.adapted(adapted, {**self.defaults, **(options or {})})
        if self._placeholder and (digests := list(marked_in(adapted))):
            return self._with_images(adapted, options, ending, digests)
        return self._apply(adapted, options, ending)

    def _with_images(
        self, messages: list[Message], options: Options, ending: PromptEnding, digests: list[str]
    ) -> str:
        """The template gets parts, and each placeholder that it writes becomes the mark again."""
        parted = [_with_parts(one) if any(marked_in([one])) else one for one in messages]
        first, *rest = self._apply(parted, options, ending).split(self._placeholder)
        if len(rest) != len(digests):
            raise InputError(
                f"the messages have {counted(len(digests), 'image')}, and the chat template "
                f"writes {self._placeholder} {counted(len(rest), 'time')}; take any out of the "
                "text, or see --chat-template"
            )
        pairs = zip(digests, rest, strict=True)
        return first + "".join(Image(digest).mark + text for digest, text in pairs)

    def check_shows(self, messages: Sequence[Message], options: Options | None = None) -> None:
        """Most templates skip a role that they do not know, and say nothing."""
        marked, expected = [], {}
        for place, message in enumerate(messages):
            mark, calls = f"{MARK}{place}x", tool_calls_of(message)
            for number, call in enumerate(calls):
                call["function"]["name"] = f"{mark}{number}x"
                expected[f"{mark}{number}x"] = f"a tool call of message {place + 1}"
            if not calls:
                expected[mark] = f"message {place + 1}, whose role is {message['role']!r}"
            marked.append(message | ({"tool_calls": calls} if calls else {"content": mark}))
        # Mistral's template writes the system message only into a prompt that awaits an answer.
        is_answered = marked[-1]["role"] == "assistant"
        text = self.render(marked[:-1] if is_answered else marked, options, "new turn")
        text += self.render(marked, options) if is_answered else ""
        shown = set(_NUMBERED_MARK.findall(text))
        for mark, what in expected.items():
            if mark not in shown:
                raise InputError(f"the chat template leaves out {excerpt(what)}")

    @property
    def shows_tools(self) -> bool:
        return self._tool_use.shows_tools

    def source(self, options: Options | None = None) -> str:
        chosen = {**self.defaults, **(options or {})}
        if self._tokenizer.chat_template is None and "chat_template" not in chosen:
            raise InputError(
                f"{self._model_name} has no chat template; give one with --chat-template, or pass "
                "--no-apply-chat-template"
            )
        return self._tokenizer.get_chat_template(chosen.get("chat_template"), chosen.get("tools"))

    def _with_known_roles(
        self, messages: Sequence[Message], options: Options | None
    ) -> Sequence[Message]:
        """As in vLLM, a developer's messages join the system's where a template lacks that role."""
        roles = {message["role"] for message in messages}
        if "developer" not in roles or _DEVELOPER.search(self.source(options)):
            return messages
        texts = [m["content"] for m in messages if m["role"] in SYSTEM_ROLES and m["content"]]
        others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
        return [{"role": "system", "content": "\n\n".join(texts)}, *others]

    def _adapted(self, message: Message) -> Message:
        if len(message) == 2 and "content" in message:
            return message
        if reasoning := reasoning_of(message):  # Each template looks under one of these.
            message = message | dict.fromkeys(REASONING_KEYS, reasoning)
        if calls := tool_calls_of(message):
            return message | {"tool_calls": calls}
        return {key: value for key, value in message.items() if key != "tool_calls"}

    def _apply_trial(self, messages: list[Message], options: Options) -> str:
        is_asked = messages[-1]["role"] == "user"
        return self._apply(messages, options, "new turn" if is_asked else "closed")

    def _apply(self, messages: list[Message], options: Options | None, ending: PromptEnding) -> str:
        if self._placeholder and self._takes_only_parts:
            messages = list(map(_with_parts, messages))
        return self._run(messages, options, ending)

    @cached_property
    def _takes_only_parts(self) -> bool:
        """SmolVLM's published template writes nothing of a message whose content is text."""
        try:
            return MARK not in self._run([{"role": "user", "content": MARK}], None, "new turn")
        except InputError:
            return True

    def _run(self, messages: list[Message], options: Options | None, ending: PromptEnding) -> str:
        try:
            arguments = {**self.defaults, **(options or {})} | {
                "chat_template": _with_fixed_date(self.source(options)),
                "add_generation_prompt": ending == "new turn",
                "continue_final_message": ending == "open turn",
            }
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        except InputError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = excerpt(error, 300)
            raise InputError(f"the chat template refuses these messages: {cause}") from None


def _with_parts(message: Message) -> Message:
    if not isinstance(text := message.get("content"), str):
        return message
    parts = as_parts(text, lambda _: {"type": "image"}) if any(marked_in([message])) else None
    return message | {"content": parts or [{"type": "text", "text": text}]}


def shared_opening(prompt: str, answered: str) -> str:
    """Returns as much of a prompt as its answered form starts with, less any part of a tag."""
    shared = commonprefix([prompt, answered])  # noqa: RUF071 - these are texts
    return shared if shared == prompt else _CUT_TAG.sub("", shared)


@lru_cache(maxsize=4)
def _with_fixed_date(template: str) -> str:
    """Llama 3.2's template writes the date into every prompt, so the data would change daily."""
    return _DATE_CALL.sub(lambda call: json.dumps(_TEMPLATE_DATE.strftime(call[2])), template)
