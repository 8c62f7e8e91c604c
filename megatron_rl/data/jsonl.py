"""Reads JSON Lines files."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_rl.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_OTHER_FORMATS = {b"PAR1": "Parquet", b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip"}


def read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each line's place, for messages, and its value. Blank lines are no rows."""
    lines = _read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, 1):
        place = f"{path}, line {number}"
        line = line.lstrip("\ufeff")  # Joined files have a byte-order mark at each seam.
        if not line.strip():
            continue
        try:
            yield place, json.loads(line, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{place}: not valid JSON ({error.msg}, column {error.colno}); "
                "JSON Lines has one whole object on each line"
            ) from None
        except RecursionError:
            raise InputError(f"{place}: nested too deeply") from None
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    for magic, kind in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{path} is a {kind} file; convert it to JSON Lines")
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(f"{path}, line {line}: not {encoding} text; save it as UTF-8") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in pairs:
        if key in row:
            raise ValueError(f"the key {key!r} appears twice")
        row[key] = value
    return row
