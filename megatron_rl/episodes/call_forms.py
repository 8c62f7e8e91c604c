"""How each family writes its tool calls. A reader accounts for every character, or raises."""

# DeepSeek's tags have a full-width bar.
# ruff: noqa: RUF001

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from megatron_rl.episodes.argument_types import Untyped
from megatron_rl.episodes.scanner import OTHER_FORM, Scanner, Unreadable, unique, whole
from megatron_rl.rows.messages import ARGUMENT_KEYS
from megatron_rl.util.text import excerpt

_NAME = r"[^\s<>\[\]{}()]+"


class ToolCall(NamedTuple):
    name: str
    arguments: Any
    id: str | None = None  # Only where the model will look for its own id above the result.


Keys = Collection[str]  # The names of the offered tools' parameters.
Calls = Iterator[ToolCall]


class CallForm(NamedTuple):
    """The fields that are text are regular expressions."""

    opening: str
    read: Callable[[Scanner, Keys], Calls]  # Starts after the opening.
    stray: str = "(?!)"  # In the words after a call, this shows that the call was cut short.
    markup: str = "(?!)"  # What stands around the words, and is no part of them.


def _close(scanner: Scanner, tag: str) -> None:
    """A stop string may have taken the last tag."""
    scanner.expect(rf"{tag}|\Z")


def _json_call(call: Any) -> ToolCall:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        raise Unreadable(OTHER_FORM)
    key = next((key for key in ARGUMENT_KEYS if key in call), "")
    if others := sorted(call.keys() - {"name", "type", "id", key}):
        raise Unreadable(f"{excerpt(repr(others[0]), 60)} stands outside of its arguments")
    arguments = {} if call.get(key) in (None, "") else call[key]
    if isinstance(arguments, str):
        arguments = whole(arguments, Scanner.json)
    return ToolCall(call["name"], arguments)


def _hermes(scanner: Scanner, keys: Keys) -> Calls:
    yield _json_call(scanner.json())
    _close(scanner, "</tool_call>")


def _llama(scanner: Scanner, keys: Keys) -> Calls:
    yield _json_call(scanner.json())
    scanner.expect(r"\Z")  # The template has room for one call, and for nothing beside it.


def _harmony(scanner: Scanner, keys: Keys) -> Calls:
    name = scanner.expect(r"(?:functions\.)?([^\s<]+).*?<\|message\|>")[1]
    yield ToolCall(name, scanner.json())
    scanner.expect(r"(?:<\|call\|>)?\Z")


def _mistral(scanner: Scanner, keys: Keys) -> Calls:
    if scanner.take(r"\["):  # Up to the tokenizer's version 7.
        yield from map(_json_call, scanner.items(scanner.json, r"\]"))
    else:
        name = scanner.expect(rf"({_NAME})(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?")[1]
        yield ToolCall(name, scanner.json())
    scanner.expect(r"(?=\[TOOL_CALLS\])|\Z")


def _section(tag: str, section: str, head: str, tail: str = "") -> CallForm:
    """DeepSeek's and Kimi's calls are in a section. `tag` and `section` take "begin" or "end"."""
    begin, end = (re.escape(tag.format(word)) for word in ("begin", "end"))

    def read(scanner: Scanner, keys: Keys) -> Calls:
        while found := scanner.take(rf"{begin}\s*{head}"):
            yield ToolCall(found["name"], scanner.json(), found.groupdict().get("id"))
            scanner.expect(rf"{tail}\s*{end}")
        _close(scanner, re.escape(section.format("end")))

    return CallForm(f"{re.escape(section.format('begin'))}|(?={begin})", read, end)


def _deepseek(head: str, tail: str = "") -> CallForm:
    return _section("<｜tool▁call▁{}｜>", "<｜tool▁calls▁{}｜>", head, tail)


def _tagged(scanner: Scanner, keys: Keys, opening: str, closing: str, last: str) -> dict[str, Any]:
    """Values are not escaped, so one ends only where another argument, or `last`, follows it."""
    pairs, ending = [], rf"{closing}(?=\s*(?:{opening}|{last}))"
    while tag := scanner.take(opening):
        value, end = scanner.until(ending)
        if not end or _hides_an_argument(value, keys, opening, closing):
            raise Unreadable(f"it is not clear where {excerpt(repr(tag['key']), 60)} ends")
        kind = tag.groupdict().get("is_text")
        read = {None: Untyped, "true": str, "false": lambda text: whole(text, Scanner.json)}[kind]
        pairs.append((tag["key"], read(value)))
    return unique(pairs)


def _hides_an_argument(value: str, keys: Keys, opening: str, closing: str) -> bool:
    """A value runs on into the next one if its closing tag is missing, or has words after it."""
    closed = re.search(closing, value)
    return any(
        tag["key"] in keys or (closed and closed.end() <= tag.start())
        for tag in re.finditer(opening, value)
    )


def _qwen3_coder(scanner: Scanner, keys: Keys) -> Calls:
    tags = r"<parameter=(?P<key>[^>\n]+)>\n?", r"\n?</parameter>"
    last = r"</function>\s*(?:</tool_call>|<function=|\Z)"
    while found := scanner.take(r"<function=([^>\n]+)>"):
        yield ToolCall(found[1], _tagged(scanner, keys, *tags, last))
        scanner.expect("</function>")
    _close(scanner, "</tool_call>")


def _glm(scanner: Scanner, keys: Keys) -> Calls:
    tags = r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>", "</arg_value>"
    yield ToolCall(scanner.expect(_NAME)[0], _tagged(scanner, keys, *tags, r"</tool_call>|\Z"))
    _close(scanner, "</tool_call>")


def _dsml(scanner: Scanner, keys: Keys) -> Calls:
    opening = r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="(?P<is_text>true|false)">'
    closing, last = "</｜DSML｜ ?parameter>", "</｜DSML｜ ?invoke>"
    while found := scanner.take(r'<｜DSML｜ ?invoke name="([^"]+)">'):
        yield ToolCall(found[1], _tagged(scanner, keys, opening, closing, last))
        scanner.expect(last)
    _close(scanner, r"</｜DSML｜ ?\w*calls>")


def _gemma(scanner: Scanner, keys: Keys) -> Calls:
    yield ToolCall(scanner.expect(rf"call:({_NAME})")[1], scanner.literal())
    _close(scanner, r"<tool_call\|>")


def _python_call(scanner: Scanner) -> ToolCall:
    def pair() -> tuple[str, Any]:
        return scanner.expect(r"([\w.-]+)\s*=")[1], scanner.literal()

    return ToolCall(scanner.expect(r"([\w.-]+)\(")[1], unique(scanner.items(pair, r"\)")))


def _olmo(scanner: Scanner, keys: Keys) -> Calls:
    while not scanner.take(r"</function_calls>|\Z"):
        yield _python_call(scanner)


def _lfm(scanner: Scanner, keys: Keys) -> Calls:
    scanner.expect(r"\[")
    yield from scanner.items(lambda: _python_call(scanner), r"\]")
    _close(scanner, r"<\|tool_call_end\|>")


# Llama 3 may write a call without a tag, and an answer in JSON may have a "name" too.
_BARE_CALL = r'\A\s*(?=\{\s*"(?:name|type)".*"(?:parameters|arguments)")'
_RECIPIENT = r"(?:<\|channel\|>\w+ )?to=(?=(?:[^<\n]|<\|(?:channel|constrain)\|>){1,200}<\|message)"
_CHANNEL = r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)?\w*<\|message\|>"

FORMS = {
    "hermes": CallForm("<tool_call>", _hermes),
    "qwen3_coder": CallForm("<tool_call>|(?=<function=)", _qwen3_coder, "</parameter>"),
    "glm": CallForm("<tool_call>", _glm, "</arg_value>"),
    "llama3": CallForm(rf"<\|python_tag\|>|{_BARE_CALL}", _llama),
    "gpt-oss": CallForm(_RECIPIENT, _harmony, markup=rf"<\|start\|>assistant|{_CHANNEL}|<\|end\|>"),
    "mistral": CallForm(r"\[TOOL_CALLS\]", _mistral),
    "deepseek_v3": _deepseek(rf"function<｜tool▁sep｜>(?P<name>{_NAME})\s+```json", "```"),
    "deepseek_v31": _deepseek(rf"(?P<name>{_NAME})<｜tool▁sep｜>"),
    "deepseek_v4": CallForm(r"<｜DSML｜ ?\w*calls>", _dsml, "</｜DSML｜"),
    "kimi_k2": _section(
        "<|tool_call_{}|>",
        "<|tool_calls_section_{}|>",
        rf"(?P<id>(?:functions\.)?(?P<name>{_NAME}):\d+)\s*<\|tool_call_argument_begin\|>",
    ),
    "gemma4": CallForm(r"<\|tool_call>", _gemma, r'<\|"\|>'),
    "olmo3": CallForm("<function_calls>", _olmo),
    "lfm2": CallForm(r"<\|tool_call_start\|>", _lfm),
}
