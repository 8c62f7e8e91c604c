"""Reads a run's JSON files, which the run may still be writing, and writes the page's JSON."""

import codecs
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from types import NoneType
from typing import Any, BinaryIO

from megatron_rl.errors import InputError, refuse_newer
from megatron_rl.metrics.files import LINE_VERSION
from megatron_rl.util.text import excerpt

JsonObject = dict[str, Any]
Fields = Mapping[str, tuple[type, ...]]

NUMBER = (int, float)
_LAST_STEP = 2**53  # JavaScript counts no further.
_TYPE_NAMES = {str: "text", int: "a number", float: "a number", list: "a list", NoneType: "null"}


@contextmanager
def open_log(path: Path) -> Iterator[BinaryIO]:
    """A file that the run has not written reads as an empty one."""
    try:
        with path.open("rb") if path.exists() else BytesIO() as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_lines(
    file: BinaryIO, check: Callable[[JsonObject], None]
) -> Iterator[tuple[int, JsonObject]]:
    """Yields each line's offset and its object. `check` raises a ValueError to refuse one."""
    offset = 0
    for number, line in enumerate(file, 1):
        if line.removeprefix(codecs.BOM_UTF8).strip():
            try:
                record = _checked(line, check)
            except (ValueError, RecursionError, OverflowError) as error:
                if _is_cut_short(line, error):
                    return
                raise InputError(f"{file.name}, line {number}: {_cause(error)}") from None
            yield offset, record
        if not line.endswith(b"\n"):
            return  # Whatever the run has written since is the rest of this line.
        offset += len(line)


def read_object(path: Path, check: Callable[[JsonObject], None]) -> JsonObject | None:
    """Reads a file that holds one object, if it exists."""
    if not path.exists():
        return None
    with open_log(path) as file:
        content = file.read()
    try:
        return _checked(content, check)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {_cause(error, 'file')}") from None


def line_at(file: BinaryIO, offset: int) -> JsonObject:
    """Reads a line again that `read_lines` has accepted."""
    file.seek(offset)
    return _parse(file.readline())


def check_fields(record: JsonObject, fields: Fields, newest: int = LINE_VERSION) -> None:
    """Checks a record of a format with versions. A field that may be null may also be left out."""
    if type(version := record.get("version")) is int:
        refuse_newer("it", version, newest)
    for name, types in {"version": (int,), **fields}.items():
        check_type(name, record.get(name), types)


def check_type(name: str, value: object, types: tuple[type, ...]) -> None:
    if type(value) not in types:
        expected = " or ".join(dict.fromkeys(_TYPE_NAMES[kind] for kind in types))
        found = "missing" if value is None else excerpt(json.dumps(value), 60)
        raise ValueError(f"{excerpt(name, 60)!r} must be {expected}, and is {found}")


def _parse(line: bytes) -> JsonObject:
    return json.loads(line.decode("utf-8-sig"))


def _checked(text: bytes, check: Callable[[JsonObject], None]) -> JsonObject:
    record = _parse(text)
    step = record.get("step") if isinstance(record, dict) else None
    if type(step) is not int or not 0 <= step <= _LAST_STEP:
        raise ValueError("expected an object whose 'step' is a whole number")
    check(record)
    return record


def _is_cut_short(line: bytes, error: Exception) -> bool:
    """Returns whether the line is the start of an object that is still being written."""
    if line.endswith(b"\n") or not line.removeprefix(codecs.BOM_UTF8).startswith(b"{"):
        return False
    if isinstance(error, UnicodeDecodeError):
        return error.reason == "unexpected end of data"
    return isinstance(error, json.JSONDecodeError) and error.msg != "Extra data"


def _cause(error: Exception, part: str = "line") -> str:
    if isinstance(error, UnicodeDecodeError):
        return "not UTF-8; save the file in that encoding"
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg}, column {error.pos + 1}); mend or remove the {part}"
    return str(error)


def encode(value: object) -> bytes:
    """With no `<` left, no text can end the element. Lone surrogates become JSON's own escapes."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode(errors="backslashreplace")


def number(value: float) -> float | str:
    """Keeps seven digits. JSON has no number for NaN and the infinities, so they become text."""
    return float(f"{value:.7g}") if math.isfinite(value) else json.dumps(value)


def numbers(values: Iterable[float]) -> list[float | str]:
    return [number(value) for value in values]
