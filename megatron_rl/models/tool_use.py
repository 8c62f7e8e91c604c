"""Hands tools and calls to a chat template in the way that this template takes them."""

# DeepSeek's tags have a full-width bar.
# ruff: noqa: RUF001

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count, product
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rows.messages import Message, tool_calls_of

Options = Mapping[str, Any]
CallFields = dict[str, Any]

_NAME, _VALUE = "zq7name7qz", "zq7value7qz"
_ASK = {"role": "user", "content": "."}
_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": _NAME, "arguments": {"k": _VALUE}},
}
_TOOL = {"name": _NAME, "description": ".", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _TOOL}]
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>{}<｜tool▁call▁end｜>"
_DEEPSEEK_V3 = _DEEPSEEK_CALL.format("function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```")
_DEEPSEEK_V31 = _DEEPSEEK_CALL.format("{name}<｜tool▁sep｜>{arguments}")
_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>"


class ToolUse:
    """`apply` renders messages as they are, and adds a generation prompt after a user's."""

    def __init__(
        self, apply: Callable[[list[Message], Options], str], source: Callable[[Options], str]
    ) -> None:
        self._apply, self._source = apply, source

    @cached_property
    def shows_tools(self) -> bool:
        return _NAME in self._apply(*self.adapted([_ASK], {"tools": _TOOLS}))

    def adapted(self, messages: list[Message], options: Options) -> tuple[list[Message], Options]:
        if any("tool_calls" in message for message in messages):
            messages = messages if self._writes_names else _with_named_ids(messages)
            messages = [self._with_calls(m) if "tool_calls" in m else m for m in messages]
        if not options.get("tools"):
            return messages, options
        tools = list(map(_as_served, options["tools"]))
        options = {**options, "tools": tools}
        if self._prompts["tools"]:
            return messages, options
        if self._prompts["xml_tools"]:  # SmolLM3's, as first published.
            return messages, {"xml_tools": tools, **options}
        if self._deepseek_form:
            return _with_system_text(messages, _tool_list(tools, self._deepseek_form)), options
        return messages, options

    def _with_calls(self, message: Message) -> Message:
        calls = message["tool_calls"]
        if not self._content_writer:
            return _with_calls(message, calls, *self._call_form)
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": self._content_writer(message.get("content") or "", calls)}

    @cached_property
    def _prompts(self) -> dict[str, str]:
        """The prompt under each variable, if that variable gets tools into it."""
        prompts = {name: self._trial([_ASK], {name: _TOOLS}) for name in ("tools", "xml_tools")}
        return {name: text if _NAME in text else "" for name, text in prompts.items()}

    @cached_property
    def _written_calls(self) -> dict[tuple[bool, str | None], str]:
        """The rendered calls, by whether the arguments are text and by the empty content's form."""
        # A tokenizer may have a template of its own for conversations with tools.
        options = {"tools": [{"type": "function", "function": _TOOL | {"name": "f"}}]}
        texts = {
            form: self._trial([_ASK, _with_calls({"role": "assistant"}, [_CALL], *form)], options)
            for form in product((False, True), ("", None))
        }
        return {form: text for form, text in texts.items() if _VALUE in text}

    @cached_property
    def _call_form(self) -> tuple[bool, str | None]:
        if not (texts := self._written_calls):
            raise InputError("the chat template has no place for tool calls; see --chat-template")
        # A template that expects text prints an object as Python does.
        return min(texts, key=lambda form: "{'k': " in texts[form])

    @cached_property
    def _writes_names(self) -> bool:
        return not self._written_calls or _NAME in self._written_calls[self._call_form]

    @cached_property
    def _deepseek_form(self) -> str | None:
        """A call as a DeepSeek template writes it, with a field for its name and its arguments."""
        if "<｜tool▁call▁begin｜>" not in (source := self._source({"tools": _TOOLS})):
            return None
        return _DEEPSEEK_V3 if "```json" in source else _DEEPSEEK_V31

    @cached_property
    def _content_writer(self) -> Callable[[str, list[CallFields]], str] | None:
        """For a template that would lose calls, which then go into the turn's content.

        SmolLM3's ignores them. DeepSeek-V3's first one looks for them only if the content is None,
        which transformers never passes on, and even then it would not end a turn of one call.
        """
        if any(no_content == "" for _, no_content in self._written_calls):
            return None
        if form := self._deepseek_form:
            return lambda words, calls: words + _deepseek_calls(form, calls)
        asks_for_tags = "<tool_call>" in "".join(self._prompts.values())
        return _hermes_content if asks_for_tags and not self._written_calls else None

    def _trial(self, messages: list[Message], options: Options) -> str:
        with suppress(InputError):
            return self._apply(messages, options)
        return ""


def _as_served(tool: Any) -> Any:
    """Many templates print a schema whole, and vLLM gives them OpenAI's fields, in this order."""
    if not (isinstance(tool, Mapping) and isinstance(given := tool.get("function"), Mapping)):
        return tool
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    strict = {} if given.get("strict") is None else {"strict": given["strict"]}
    return {"type": "function", "function": function | strict}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_calls(
    message: Message, calls: list[CallFields], as_text: bool, no_content: str | None
) -> Message:
    def written(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": _json(function["arguments"])} if as_text else function

    calls = [call | {"function": written(call["function"])} for call in calls]
    return message | {"content": message.get("content") or no_content, "tool_calls": calls}


def _hermes_content(words: str, calls: list[CallFields]) -> str:
    texts = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls]
    return "\n".join(filter(None, [words, *texts]))


def _deepseek_calls(form: str, calls: list[CallFields]) -> str:
    functions = (call["function"] for call in calls)
    texts = (form.format(name=f["name"], arguments=_json(f["arguments"])) for f in functions)
    # R1's templates would take this tag for the end of the thinking, and cut the turn there.
    return _DEEPSEEK_CALLS.format("\n".join(texts).replace("</think>", r"<\/think>"))


def _with_named_ids(messages: list[Message]) -> list[Message]:
    """Kimi K2's template writes a call's id and no name, so the id must be `functions.NAME:N`."""
    numbers, waiting, named = count(), list[tuple[Any, str]](), []
    for message in messages:
        if calls := tool_calls_of(message):
            waiting = [(call.get("id"), _named_id(call, next(numbers))) for call in calls]
            calls = [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            ids, own = [old for old, _ in waiting], message.get("tool_call_id")
            _, new = waiting.pop(ids.index(own) if own in ids else 0)
            message = message | {"tool_call_id": new}
        named.append(message)
    return named


def _named_id(call: CallFields, number: int) -> str:
    name, given = call["function"]["name"], str(call.get("id"))
    is_named = re.fullmatch(rf"(functions\.)?{re.escape(name)}:\d+", given)
    return given if is_named else f"functions.{name}:{number}"


def _tool_list(tools: Sequence[Any], form: str) -> str:
    """DeepSeek's templates leave it to the system message to say what the tools are."""
    example = _DEEPSEEK_CALLS.format(form.format(name="NAME", arguments="ARGUMENTS"))
    schemas = "\n".join(map(_json, tools))
    return (
        f"## Tools\nThese are your tools:\n{schemas}\n\nCall them in this form, where ARGUMENTS is "
        f"a JSON object that fits the tool's parameters:\n{example}"
    )


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
