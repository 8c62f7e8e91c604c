"""Reads JSON Lines and JSON, and refuses what the json module would take in silence."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megatron_rl.data.text_files import TextFile
from megatron_rl.errors import InputError

MAX_DEPTH = 64
MAX_DOCUMENT_CHARACTERS = 2**29

_CONTAINERS = frozenset([dict, list])
_NOT_BLANK = re.compile(r"\S")


def read_json_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    number = 0
    with _refusing(lambda: f"{file.path}, line {number}"):
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                yield number, _shallow(_DECODER.decode(line))


def read_json_document(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Reads a list of rows, or indented rows one after another, as jq writes them."""
    lines, size = [], 0
    for line in file.lines(longest=MAX_DOCUMENT_CHARACTERS):
        lines.append(line)
        if (size := size + len(line)) > MAX_DOCUMENT_CHARACTERS:
            raise InputError(
                f"{file.path} is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; "
                "use JSON Lines"
            )
    rows: list[Any] = []
    text, end = "".join(lines), 0
    with _refusing(lambda: str(file.path), names_line=True):
        while start := _NOT_BLANK.search(text, end):
            value, end = _DECODER.raw_decode(text, start.start())
            rows += map(_shallow, value if isinstance(value, list) else [value])
    yield from enumerate(rows, 1)


@contextmanager
def _refusing(place: Callable[[], str], *, names_line: bool = False) -> Iterator[None]:
    try:
        yield
    except (InputError, UnicodeError):
        raise
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if names_line else ""
        cause = f"not valid JSON ({error.msg}, column {error.colno})"
        raise InputError(f"{place()}{line}: {cause}") from None
    except RecursionError:
        raise InputError(f"{place()}: nested too deeply; the limit is {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise InputError(f"{place()}: {error}") from None


def _shallow(row: Any) -> Any:
    level = [row]
    for _ in range(MAX_DEPTH + 1):
        nested = [value for value in level if type(value) in _CONTAINERS]
        if not nested:
            return row
        level = [item for v in nested for item in (v.values() if type(v) is dict else v)]
    raise RecursionError


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r} appears twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
