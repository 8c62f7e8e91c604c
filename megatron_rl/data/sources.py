"""From what a flag names, to rows: files, folders, globs, hub data sets and the built-in one."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from megatron_rl.config import ARITHMETIC
from megatron_rl.data.arrow_rows import (
    ARROW_FILE,
    ARROW_STREAM,
    dataset_rows,
    read_arrow_rows,
    read_parquet_rows,
)
from megatron_rl.data.data_sets import (
    HUB_PREFIX,
    SAVED_METADATA,
    SplitChoice,
    image_paths_of,
    is_saved,
    load_folder,
    load_from_hub,
)
from megatron_rl.data.folders import matches_of, partition_columns, parts_of
from megatron_rl.data.text_files import (
    MAX_DOCUMENT_CHARACTERS,
    TextFile,
    read_json_document,
    read_json_lines,
    read_table_rows,
)
from megatron_rl.errors import InputError
from megatron_rl.rows.images import HERE, ImagePaths
from megatron_rl.util.encodings import MEND
from megatron_rl.util.keys import derive_seed, permutation
from megatron_rl.util.numpy_values import without_numpy
from megatron_rl.util.python_objects import PythonObject
from megatron_rl.util.text import excerpt

NumberedRows = Iterable[tuple[int, Any]]

_JSON_FILE = re.compile(r"jsonl?(\.gz)?$", re.IGNORECASE)

HELD_OUT_ROWS = 100

_PEOPLE = ("Mia", "Tom", "Ava", "Leo", "Zoe", "Sam", "Ivy", "Max")
_THINGS = ("pens", "apples", "books", "coins", "cards", "shells", "stamps", "cups")
_QUESTION = "{person} has {has} {things} and {event}. How many {things} does {person} have now?"


@dataclass(frozen=True)
class RowSource:
    name: str
    unit: str  # What the rows' numbers count.
    rows: NumberedRows
    image_paths: ImagePaths = HERE

    def refusal(self, number: int, cause: object) -> InputError:
        return InputError(f"{self.name}, {self.unit} {number}: {cause}")


def open_sources(
    source: str,
    known: Collection[str],
    note: Callable[[str], None],
    *,
    held_out: bool = False,
    encoding: str | None = None,
) -> Iterator[RowSource]:
    """`known` are the columns of the prompt's text. A table's header has one of them."""
    if source == ARITHMETIC:
        yield RowSource(source, "row", enumerate(arithmetic_rows(held_out=held_out), 1))
        return
    if isinstance(source, PythonObject):
        rows = source.value
        is_listed = isinstance(rows, list | tuple)
        numbered = enumerate(map(without_numpy, rows), 1) if is_listed else dataset_rows(rows)
        yield RowSource(str(source), "row", numbered)
        return
    choice = SplitChoice(held_out, note)
    if source.startswith(HUB_PREFIX):
        rows = dataset_rows(load_from_hub(source, choice))
        yield RowSource(source, "row", rows, image_paths_of(source))
        return
    with _refusing_damage(source):
        parts = [part for match in matches_of(source) for part in parts_of(match, choice)]
        partitions = partition_columns(source, parts)
    for path in parts:
        with _refusing_damage(path):
            if path.is_dir():
                unit, rows = "row", dataset_rows(load_folder(path, choice))
            elif stored := _open_binary(path, partitions.get(path, {})):
                unit, rows = "row", stored
            else:
                unit, rows = _open_text(TextFile.of(path, note, encoding), known, note)
        folder = (path if path.is_dir() else path.parent).absolute()
        yield RowSource(str(path), unit, _guarded(rows, path), ImagePaths(folder))


def check_present(source: str) -> None:
    """Refuses a path that matches no file, without reading any."""
    if not (isinstance(source, PythonObject) or source.startswith((HUB_PREFIX, "builtin:"))):
        matches_of(source)


def _open_binary(path: Path, partition: dict[str, Any]) -> Iterator[tuple[int, Any]] | None:
    """Returns None for a text file. The content says which format it is."""
    if path.name in SAVED_METADATA and is_saved(path.parent):
        raise InputError(f"{path} holds no rows; name the data set's folder, {path.parent}")
    with path.open("rb") as stored:
        magic = stored.read(8)
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is an archive or a spreadsheet; unpack it, or save it as CSV")
    if magic.startswith((ARROW_FILE, ARROW_STREAM)):
        return read_arrow_rows(path, magic)
    return read_parquet_rows(path, partition) if magic.startswith(b"PAR1") else None


def _open_text(
    file: TextFile, known: Collection[str], note: Callable[[str], None]
) -> tuple[str, Iterator[tuple[int, Any]]]:
    """Returns what the rows' numbers count, and the rows."""
    path = file.path
    first = next(filter(None, map(str.strip, file.lines(MAX_DOCUMENT_CHARACTERS))), "")
    # A first line that is neither, such as a comment, is judged by the file's name.
    if not (first in ("", "[") or first.startswith(("{", "[{")) or _JSON_FILE.search(path.name)):
        note(f"{path} is a table, so the numbers in it are read as text")
        return "line", read_table_rows(file, known)
    if first.startswith("[") or first == "{":
        return "row", read_json_document(file)
    return "line", read_json_lines(file)


def _guarded(rows: NumberedRows, path: Path) -> Iterator[tuple[int, Any]]:
    with _refusing_damage(path):
        yield from rows


@contextmanager
def _refusing_damage(path: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnicodeError as error:  # Only the decoders of UTF-16 and UTF-32 raise it.
        raise InputError(f"cannot read {path} ({excerpt(error)}); {MEND}") from None
    except (PermissionError, FileNotFoundError) as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # Each decompressor and Arrow have errors of their own.
        raise InputError(f"{path} is truncated or damaged: {excerpt(error, 200)}") from None


def arithmetic_rows(*, held_out: bool) -> list[dict[str, str]]:
    """`builtin:arithmetic`: one-step word problems that a 135M model can learn in minutes.

    The splits share no pair of numbers, in either order, so recall of a sum cannot pass.
    """
    rows = []
    for has, change in product(range(2, 10), range(1, 10)):
        if ((min(has, change) + 2 * max(has, change)) % 5 == 0) != held_out:
            continue
        events = {f"gets {change} more": has + change}
        if change < has:
            events[f"gives away {change}"] = has - change
        for (event, answer), person, things in product(events.items(), _PEOPLE, _THINGS):
            question = _QUESTION.format(person=person, has=has, things=things, event=event)
            rows.append({"question": question, "answer": str(answer)})
    shuffled = [rows[place] for place in permutation(len(rows), derive_seed(ARITHMETIC))]
    return shuffled[:HELD_OUT_ROWS] if held_out else shuffled
