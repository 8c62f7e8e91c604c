"""Makes a conversation's turns of columns that may hold text, numbers or messages."""

import math
import re
from collections.abc import Mapping
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rows.cells import read_nested
from megatron_rl.rows.columns import column_name
from megatron_rl.rows.messages import Message, as_context, holds_messages, read_messages

_NESTED_LIST = re.compile(r"\s*\[\s*(?:[\[({\]]|array\()")
_ASKERS = ("user", "human", "question", "query", "prompt")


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
    value = [value] if isinstance(value, Mapping) and _has_role(value) else value
    return read_messages(value) if holds_messages(value) else [as_turn(role, value)]


def as_turn(role: str, content: Any) -> Message:
    is_number = type(content) is int or (type(content) is float and math.isfinite(content))
    return read_messages([{"role": role, "content": str(content) if is_number else content}])[0]
