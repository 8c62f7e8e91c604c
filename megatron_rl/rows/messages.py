"""Brings the messages of any data set into the form that chat templates take."""

import json
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rows.columns import column_name, read_nested
from megatron_rl.rows.images import source_in
from megatron_rl.util.text import excerpt

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The tags that open a model's thinking within its turn, and those that close it.
THINKING_TAGS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
}
SYSTEM_ROLES = ("system", "developer")
KNOWN_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool", "ipython")
_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "bot", "model"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's and ms-swift's. The content is a call.
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
# Each trainer has its own word for "train on this turn". torchtune's `masked` is the opposite.
_LOSS_KEYS = ("loss", "step_loss_mask", "weight", "loss_scale", "loss_mask", "train", "masked")
_OTHER_MEDIA_KEYS = ("audio", "audios", "video", "videos")
SLOT = "<image>"  # Where a row's next image goes.
IMAGES = "images"  # A message's key, until `with_marks`: for each slot, its image or None.
IMAGE_PARTS = ("image", "image_url", "input_image")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_MESSAGE_KEY = re.compile(r"""["'](role|content|from|value)["']\s*:""", re.IGNORECASE)
_ASKER = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](?:system|user|human)["']""", re.IGNORECASE)

_NESTED_LIST = re.compile(r"\s*\[\s*(?:[\[({\]]|array\()")
_ASKERS = ("user", "human", "question", "query", "prompt")


def holds_messages(value: Any) -> bool:
    """A table's cell has them as text. Other JSON is text that the model should see."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        keys = set(map(str.lower, _MESSAGE_KEY.findall(value)))
        is_whole = keys >= {"role", "content"} or keys >= {"from", "value"}
        return is_whole or bool(_ASKER.search(value))
    return isinstance(value, list | tuple)


def read_messages(value: Any) -> list[Message]:
    """Every message gets a known spelling of its role, and text as its content."""
    messages: list[Message] = []
    for item in read_nested(value) if isinstance(value, str) else value:
        message = _read_message(item)
        if message["role"] not in _CALL_ROLES:
            messages.append(message)
            continue
        own_turn = message | {"role": "assistant", "content": ""}
        if not messages or messages[-1]["role"] != "assistant":
            messages.append(own_turn)
        if _marks(message) and is_trained(own_turn) != is_trained(messages[-1]):
            raise InputError("only part of a turn is marked as trained on; mark its calls alike")
        calls = _parsed(message["content"], "a tool call")
        calls = calls if isinstance(calls, list) else [calls]
        messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", []), *calls]
    for message in messages:
        tool_calls_of(message)  # Refuses a malformed call now, while its row is known.
    return _with_results_in_order(messages)


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates write no ids, so only its place pairs a result with its call."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        ids = [c.get("id") for c in tool_calls_of(ordered[-1])] if are_results and ordered else []
        if all(message.get("tool_call_id", "") in ids for message in run):
            run.sort(key=lambda message: ids.index(message["tool_call_id"]))
        ordered += run
    return ordered


def reasoning_of(message: Mapping[str, Any]) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def tool_calls_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the calls in OpenAI's form, with their arguments parsed."""
    calls = _parsed(message.get("tool_calls") or [], "'tool_calls'")
    if not isinstance(calls, list):
        raise InputError(f"'tool_calls' must be a list, not {excerpt(calls, 60)}")
    return [_read_call(call) for call in calls]


def read_tools(value: Any) -> list[dict[str, Any]]:
    """ShareGPT lists bare functions, and templates want each inside OpenAI's wrapper."""
    tools = _parsed(value, "'tools'")
    tools = [_parsed(tool, "a tool") for tool in tools] if isinstance(tools, list) else tools
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InputError(f"'tools' must be a list of schemas, not {excerpt(value, 60)}")
    return [
        tool if "function" in tool or "type" in tool else {"type": "function", "function": tool}
        for tool in tools
    ]


def tool_names(schemas: Sequence[Mapping[str, Any]]) -> list[str]:
    functions = (schema.get("function", schema) for schema in schemas)
    return [str(one.get("name")) for one in functions if isinstance(one, Mapping)]


def is_trained(message: Mapping[str, Any]) -> bool:
    """Whether a demonstration's turn is trained on, and not context only."""
    marks = _marks(message)
    for key, value in marks.items():
        if value not in (0, 1):
            raise InputError(f"a turn's {key!r} must be 0 or 1, not {excerpt(repr(value), 40)}")
    return message["role"] == "assistant" and all(
        bool(value) != (key == "masked") for key, value in marks.items()
    )


def as_context(message: Message) -> Message:
    """Marks an assistant's turn as not trained on, unless it has a mark of its own."""
    is_unmarked = message["role"] == "assistant" and not _marks(message)
    return message | {"loss": False} if is_unmarked else message


def _marks(message: Mapping[str, Any]) -> dict[str, Any]:
    return {key: message[key] for key in _LOSS_KEYS if key in message}


def _read_message(item: Any) -> Message:
    if isinstance(item, str) and item.startswith("{"):  # The datasets library's Json type.
        item = read_nested(item)
    message = {}
    if isinstance(item, Mapping):
        # Parquet fills in a None for a key that only some messages have.
        message = {str(key).lower(): value for key, value in item.items() if value is not None}
    if "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    if not isinstance(message.get("role"), str):
        raise InputError(f"a message needs a role and content, and {excerpt(item, 80)} has not")
    role = unicodedata.normalize("NFKC", message["role"]).strip(" \t\n.:").lower()
    message["role"] = _ROLES.get(role, role)
    if "function_call" in message:
        message["tool_calls"] = [message.pop("function_call")]
    if "content" not in message and not (message.get("tool_calls") or reasoning_of(message)):
        raise InputError(f"a message needs a role and content, and {excerpt(item, 80)} has not")
    message["content"], sources = _read_content(message.get("content", ""))
    _add_images(message, sources)
    if not isinstance(reasoning_of(message), str):
        raise InputError(f"a turn's reasoning must be text: {excerpt(reasoning_of(message), 60)}")
    for key in filter(message.get, _OTHER_MEDIA_KEYS):
        raise InputError(f"a message has {key!r}, and a model takes only text and images")
    return message


def _read_content(content: Any) -> tuple[str, list[Any]]:
    """Returns text, since many templates print a list of parts as Python would, or leave it out.

    It also returns each slot's part, or None for an `<image>` that was in the text.
    """
    whole, sources, follows_text = "", list[Any](), False
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in IMAGE_PARTS:
            whole, follows_text = whole + SLOT, False
            sources.append(part)
            continue
        if not isinstance(text := part.get("text") if kind == "text" else part, str):
            raise InputError(
                f"a message's content must be text or images, not {excerpt(repr(text), 80)}"
            )
        whole, follows_text = whole + "\n" * follows_text + text, True  # As vLLM joins them.
        sources += [None] * text.count(SLOT)
    return whole, sources


def _add_images(message: Message, sources: list[Any]) -> None:
    """A message may also list its images, which fill its slots or else lead its text."""
    listed = [message.pop(key) for key in (IMAGES, "image") if key in message]
    own = [one for value in listed for one in (value if isinstance(value, list) else [value])]
    if own and not sources:
        message["content"] = SLOT * len(own) + message["content"]
    elif own and (len(own) != len(sources) or any(map(source_in, sources))):
        raise InputError(f"a message's {len(own)} images do not fit the places in its content")
    if any(one is not None and one != "" for one in own or sources):
        message[IMAGES] = own or sources


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputError(f"a tool call needs a name, and {excerpt(call, 80)} has none")
    given: Any = next((function[key] for key in ARGUMENT_KEYS if function.get(key)), {})
    if not given and any(value and isinstance(value, Mapping) for value in function.values()):
        raise InputError(f"a tool call's arguments belong under 'arguments': {excerpt(call, 80)}")
    arguments = _parsed(given, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise InputError(f"a tool call's arguments must be an object, not {excerpt(given, 60)}")
    rest = {key: call[key] for key in ("id", "content_type") if call.get(key)}
    named = {"name": function["name"], "arguments": arguments}
    return rest | {"type": "function", "function": named}


def _parsed(value: Any, what: str) -> Any:
    try:
        return read_nested(value) if isinstance(value, str) else value
    except InputError:
        raise InputError(f"{what} must be valid JSON: {excerpt(json.dumps(value), 80)}") from None


def read_history(value: Any) -> list[Message] | None:
    """Alpaca's and ms-swift's earlier exchanges. Returns None for any other `history`."""
    if isinstance(value, str) and _NESTED_LIST.match(value):
        value = read_nested(value)
    if not isinstance(value, list):
        return None if value else []
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        return [turn for pair in value for turn in exchange(*pair)]
    if all(isinstance(turn, Mapping) and _has_role(turn) for turn in value):
        return read_messages(value)
    if any(map(_looks_like_turn, value)):
        raise InputError(
            "'history' must be a list of [question, answer], or of messages; if the model is not "
            "to see it, rename the column"
        )
    return None


def _looks_like_turn(item: Any) -> bool:
    if isinstance(item, Mapping):
        return _has_role(item) or any(column_name(key) in _ASKERS for key in item)
    return isinstance(item, list)


def _has_role(turn: Mapping[str, Any]) -> bool:
    return any(column_name(key) in ("role", "from") for key in turn)


def exchange(ask: Any, answer: Any) -> list[Message]:
    """As in TRL, the turns inside a prompt are not trained on."""
    return [*map(as_context, as_turns("user", ask)), *as_turns("assistant", answer)]


def as_turns(role: str, value: Any) -> list[Message]:
    """Makes turns of a column that may hold text, a number or messages."""
    value = [value] if isinstance(value, Mapping) and _has_role(value) else value
    return read_messages(value) if holds_messages(value) else [as_turn(role, value)]


def as_turn(role: str, content: Any) -> Message:
    is_number = type(content) is int or (type(content) is float and math.isfinite(content))
    return read_messages([{"role": role, "content": str(content) if is_number else content}])[0]
