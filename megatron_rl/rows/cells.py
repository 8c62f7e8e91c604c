"""Reads lists and objects that were stored as text: in JSON, or as pandas prints them."""

import ast
import json
import re
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.util.text import excerpt

_START = re.compile(r"""\s*(?:\[\s*)?\{\s*["']""")
# Only Python opens a text with a single quote. Broken JSON must not pass for Python.
_PYTHON = re.compile(r"""(?:"(?:[^"\\]|\\.)*+"|[^"'])*+'|\s*\[\s*(?:\(|array\()""")
# NumPy prints no commas between an array's objects, and wraps an inner array in array(…).
_NUMPY_MARKS = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"|(?P<gap>(?<=\})\s+(?=\{)|(?<=\))\s+(?=array\())|\barray(?=\()|,\s*dtype=\w+"
)


def looks_nested(text: str) -> bool:
    return _START.match(text) is not None


def read_nested(text: str) -> Any:
    try:
        if _PYTHON.match(text):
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
