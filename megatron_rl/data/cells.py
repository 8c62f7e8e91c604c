"""Reads lists and objects that were stored as text: in JSON, or as pandas prints them."""

import ast
import json
import re
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.text import excerpt

_START = re.compile(r"""\s*(?:\[\s*)?\{\s*(["'])""")
# NumPy prints no commas between an array's objects, and wraps an inner array in array(…).
_NUMPY_MARKS = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"|(?P<gap>(?<=\})\s+(?=\{))|\barray(?=\()|,\s*dtype=\w+"
)


def looks_nested(text: str) -> bool:
    return _START.match(text) is not None


def read_nested(text: str) -> Any:
    """Parses an object or a list of them. The quotes of its first key tell JSON from Python."""
    start = _START.match(text)
    try:
        if start and start[1] == "'":
            literal = _NUMPY_MARKS.sub(lambda m: m["text"] or ("," if m["gap"] else ""), text)
            text = json.dumps(ast.literal_eval(literal.strip()))
        return json.loads(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(f"cannot read {excerpt(text, 60)}; write it as JSON") from None


def as_text(value: Any) -> str:
    """Returns a column's value as it goes into a prompt."""
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
