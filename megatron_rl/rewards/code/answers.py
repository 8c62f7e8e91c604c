"""Finds a response's code, and compares what that code gave with what a test expects."""

import json
import math
import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

from megatron_rl.rewards.final_answer import after_thinking

_OPENING = re.compile(
    r"(?P<indent> *+)(?P<prose>(?:[^`~]|[`~]{1,2}+(?![`~]))*+)(?P<fence>`{3,}+|~{3,}+) *+"
    r"(?P<language>\w*+)(?P<rest>[^`]*+)"
)
_CLOSING = re.compile(r"(?P<indent> *+)(?P<fence>`{3,}+|~{3,}+)(?!\w)")
_PYTHON = ("python", "python3", "py", "py3")
_NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?", re.ASCII)
_TOLERANCE = 1e-6


def last_code_block(response: str, names: Collection[str] = ()) -> str | None:
    """Looks after the thinking. A solution is often followed by an example or its output, so a
    block that is marked as Python wins over one that is not, and so does one that defines a name.
    """
    defines = re.compile(
        rf"(?m)^[ \t]*(?:async def|def|class) +(?:{'|'.join(map(re.escape, names))})\b"
    )
    ranked = [
        (bool(names and defines.search(code)), bool(language), place, code)
        for place, (language, code) in enumerate(_blocks(after_thinking(response) or ""))
        if language.lower() in ("", *_PYTHON) and not code.lstrip().startswith(">>>")
    ]
    return max(ranked)[-1] if ranked else None


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """As in Markdown, a block may run to the end, and a fence that is indented further is code."""
    lines = iter(re.split(r"\r?\n", text))
    for opening in filter(None, map(_OPENING.fullmatch, lines)):
        if opening["prose"] and opening["rest"].strip():  # It only speaks of a fence.
            continue
        indent, fence, code = len(opening["indent"]), opening["fence"], []
        for line in lines:
            end = _CLOSING.match(line)
            if end and len(end["indent"]) < indent + 4 and end["fence"].startswith(fence):
                break
            is_last = not end and line.endswith(fence) and "#" not in line
            code.append(line.removeprefix(opening["indent"]).removesuffix(fence * is_last))
            if is_last:
                break
        else:  # Nothing else closes it, so a fence that is indented too far does.
            ends = [place for place, line in enumerate(code) if line.strip() == fence]
            code = code[: ends[-1]] if ends else code
        if any(map(str.strip, code)):
            yield opening["language"], "\n".join(code)


def is_same_output(found: str, expected: str) -> bool:
    """As contests do, compares word by word, and allows an error only where a point is expected."""
    words, wanted = found.split(), expected.split()
    return len(words) == len(wanted) and all(map(_is_same_word, words, wanted))


def _is_same_word(found: str, expected: str) -> bool:
    if found == expected or "." not in expected:
        return found == expected
    are_numbers = _NUMBER.fullmatch(found) and _NUMBER.fullmatch(expected)
    return bool(are_numbers) and _is_close(float(found), float(expected))


def is_same_result(found: str, expected: Any, *, may_be_wrapped: bool) -> bool:
    """`found` is JSON. APPS has some functions' results inside a list of one."""
    try:
        result = json.loads(found, parse_int=Decimal)  # Which reads any length in linear time.
        return _is_same(result, expected) or (may_be_wrapped and _is_same([result], expected))
    except (ValueError, RecursionError):
        return False


def _is_same(found: Any, expected: Any) -> bool:
    if isinstance(found, list) and isinstance(expected, list):
        return len(found) == len(expected) and all(map(_is_same, found, expected))
    if isinstance(found, dict) and isinstance(expected, dict):
        wanted = {str(key): value for key, value in expected.items()}
        return found.keys() == wanted.keys() and all(_is_same(found[k], wanted[k]) for k in found)
    if isinstance(expected, float) and isinstance(found, float | Decimal):
        return _is_close(float(found), expected)
    return found == expected


def _is_close(found: float, expected: float) -> bool:
    return math.isclose(found, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
