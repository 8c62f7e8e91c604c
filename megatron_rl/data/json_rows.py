"""Reads JSON Lines and JSON, told apart by content."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

from megatron_rl.data.text_files import numbered_lines
from megatron_rl.errors import InputError

MAX_DEPTH = 64
MAX_DOCUMENT_CHARACTERS = 2**29

_CONTAINERS = frozenset([dict, list])
_BLANK = re.compile(r"[\s\ufeff]*")  # Joined files have a byte-order mark at each seam.


def read_json_rows(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """Each row, with the line where it starts."""
    start = file.read(2**16).lstrip("\ufeff \t\n")
    file.seek(0)
    first_line = start.partition("\n")[0].strip()
    if start.startswith("[") or first_line == "{":
        yield from _read_document(file, path)
        return
    for number, line in numbered_lines(file, path):
        if line := line.strip("\ufeff \t\n"):
            row, end = _decode(line, 0, path, number)
            if end < len(line):
                raise InputError(f"{path}, line {number}: not valid JSON (more follows the object)")
            yield number, row


def _read_document(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """A list of rows, or indented rows one after another."""
    text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise InputError(
            f"{path} is over the limit of {len(text) - 1:,} characters; use JSON Lines"
        )
    at, line = 0, 1

    def skip_to(place: int) -> str:
        nonlocal at, line
        blank = _BLANK.match(text, place)
        place = blank.end() if blank else place
        at, line = place, line + text.count("\n", at, place)
        return text[at : at + 1]

    is_list = skip_to(0) == "["
    ahead, closing = skip_to(at + is_list), "]" if is_list else ""
    while ahead != closing:
        row, end = _decode(text, at, path, line)
        yield line, row
        ahead = skip_to(end)
        if is_list and ahead == ",":
            ahead = skip_to(at + 1)
        elif is_list and ahead != "]":
            raise InputError(f"{path}, line {line}: not valid JSON (expected , or ])")
    if is_list and skip_to(at + 1):
        raise InputError(f"{path}, line {line}: not valid JSON (more follows the list of rows)")


def _decode(text: str, start: int, path: Path, line: int) -> tuple[Any, int]:
    try:
        row, end = _DECODER.raw_decode(text, start)
        # Only a row that nests at all has its brackets counted, and only one with many is walked.
        is_flat = type(row) is dict and _CONTAINERS.isdisjoint(map(type, row.values()))
        brackets = 0 if is_flat else text.count("[", start, end) + text.count("{", start, end)
        if brackets > MAX_DEPTH and _depth(row) > MAX_DEPTH:
            raise RecursionError
        return row, end
    except json.JSONDecodeError as error:
        line += text.count("\n", start, error.pos)
        cause = f"not valid JSON ({error.msg}, column {error.colno})"
    except RecursionError:
        cause = f"nested too deeply; the limit is {MAX_DEPTH} levels"
    except ValueError as error:
        cause = str(error)
    raise InputError(f"{path}, line {line}: {cause}")


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        repeated = next(a for a, b in pairwise(keys) if a == b)
        raise ValueError(f"the key {repeated!r} appears twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
