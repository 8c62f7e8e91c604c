"""Reads JSON Lines, JSON, CSV and TSV as people save them: compressed or not, in any encoding."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from xopen import xopen

from megatron_rl.errors import InputError
from megatron_rl.rows.columns import column_name, looks_nested, read_nested
from megatron_rl.rows.reader import LABEL_KEYS, SYSTEM_KEYS
from megatron_rl.util.encodings import MEND, find_encoding
from megatron_rl.util.text import excerpt

MAX_ROW_CHARACTERS = 2**24
MAX_FILE_CHARACTERS = 2**36
MAX_PACKING_RATIO = 500  # Text packs about 5 times; deflate's limit, for a bomb, is near 1000.

MAX_DEPTH = 64
MAX_DOCUMENT_CHARACTERS = 2**29

_CONTAINERS = frozenset([dict, list])
_NOT_BLANK = re.compile(r"\S")

_DELIMITERS = ",;\t|"
_LINES_FOR_HEADER = 20
_QUOTED_AFTER_SPACE = re.compile(r' +"[^"]*"')
_TOTAL = re.compile(r"\s*(grand |sub-?)?totals?\s*:?\s*", re.IGNORECASE)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def of(
        cls, path: Path, note: Callable[[str], None], given: str | None, *, is_data: bool = True
    ) -> "TextFile":
        """`given` is --data-encoding."""
        with xopen(path, "rb", threads=0) as file:
            try:
                found = find_encoding(
                    file, given, lambda how: note(f"{path} was {how}"), is_data=is_data
                )
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
        return cls(path, found)

    def lines(self, longest: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
        """Any line ending reads as a newline. Joined files have a byte-order mark at each seam."""
        path = self.path
        left = limit = min(MAX_FILE_CHARACTERS, MAX_PACKING_RATIO * path.stat().st_size + 2**26)
        # Undecodable bytes come through as surrogates, so that their line can be named.
        with xopen(path, "rt", threads=0, encoding=self.encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
                if len(line) > longest:
                    raise InputError(
                        f"{path}, line {number}: over the limit of {longest:,} characters"
                    )
                if (left := left - len(line)) < 0:
                    raise InputError(
                        f"{path} holds over {limit:,} characters, the limit; unpack or split it"
                    )
                try:
                    line.encode()
                except UnicodeEncodeError:
                    raise InputError(
                        f"{path}, line {number}: not {self.encoding} text; {MEND}"
                    ) from None
                yield line.lstrip("\ufeff")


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


def read_table_rows(file: TextFile, known: Collection[str]) -> Iterator[tuple[int, Any]]:
    """Reads CSV and TSV. The header is the first line that names a known column."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    known = set(map(column_name, known))
    header_line, delimiter = _find_header(file, known)
    lines = islice(file.lines(), header_line - 1, None)
    # Spaces after the separators are layout if the header has them, and otherwise indentation.
    is_spaced = f"{delimiter} " in (header := next(lines))
    reader = csv.reader(
        chain([header], lines), delimiter=delimiter, strict=True, skipinitialspace=is_spaced
    )
    line, texts = header_line, {*known, *SYSTEM_KEYS, "input"}
    last: tuple[int, dict[str, Any]] = line, {}
    try:
        names = [name.strip() for name in next(reader)]
        named = [column_name(name) for name in names if name]
        if len(set(named)) < len(named):
            raise csv.Error("a column's name appears twice")
        line = header_line + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells):
                row = _to_row(names, cells, texts)
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise csv.Error("a quote opens here, and takes in the next rows; double it")
                if delimiter == ";":
                    _check_points(row)
                yield line, row
                last = line, row
            line = header_line + reader.line_num
        line, row = last
        _check_not_sums(row, known)
    except csv.Error as error:
        raise InputError(f"{file.path}, line {line}: {error}") from None


def _find_header(file: TextFile, known: Collection[str]) -> tuple[int, str]:
    """Returns its line, and the delimiter that sets its known names apart.

    A title may be a column's name on its own, so a line of several names wins.
    """
    found = []
    head = enumerate(islice(file.lines(), _LINES_FOR_HEADER), 1)
    for (number, line), delimiter in product(head, _DELIMITERS):
        (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        cells = list(map(column_name, cells))
        if any(cell in known for cell in cells):
            names = sum(cell in known or cell in LABEL_KEYS for cell in cells)
            found.append((names, sum(map(bool, cells)) > 1, -number, len(cells), delimiter))
    if not found:
        raise InputError(
            f"{file.path}: none of its first {_LINES_FOR_HEADER} lines is a header with one of "
            f"{', '.join(sorted(known))}; add one, or name the column with --input-key"
        )
    *_, number, width, delimiter = max(found)
    return -number, delimiter if width > 1 else "\t" if ".tsv" in file.path.suffixes else ","


def _to_row(names: list[str], cells: list[str], texts: Collection[str]) -> dict[str, Any]:
    if len(cells) < len(names) and any(names[len(cells) :]) or any(cells[len(names) :]):  # noqa: RUF021
        raise csv.Error(
            f"{len(cells)} fields under a header of {len(names)}, in {excerpt(cells, 80)}; "
            "quote a value that holds the separator"
        )
    if [cell.strip() for cell in cells] == names:
        raise csv.Error("the header appears again; remove it")
    if any(map(_QUOTED_AFTER_SPACE.fullmatch, cells)):
        raise csv.Error("a space before a quote makes the quote text; remove the space")
    # What the model reads stays as it was typed. The row's reader finds any messages in it.
    return {
        name: (cell if column_name(name) in texts else _value(cell.lstrip(" "))) or None
        for name, cell in zip(names, cells, strict=False)
        if name
    }


def _check_not_sums(row: dict[str, Any], known: Collection[str]) -> None:
    ask = next((value for name, value in row.items() if column_name(name) in known), None)
    if ask and _TOTAL.fullmatch(ask):
        raise csv.Error(f"{ask.strip()!r} looks like a spreadsheet's row of sums; remove it")


def _check_points(row: dict[str, Any]) -> None:
    """Where semicolons separate, a point may group thousands."""
    for name, value in row.items():
        if _GROUPED.fullmatch(str(value)) and column_name(name) in LABEL_KEYS:
            raise csv.Error(f"the label {value!r} is ambiguous; save the file with commas")


def _value(cell: str) -> Any:
    """Returns the object that a cell spells out. Text that only starts like one stays text."""
    if looks_nested(cell):
        with suppress(InputError):
            return read_nested(cell)
        if cell.startswith("["):
            raise csv.Error(f"cannot read the list {excerpt(cell, 60)}; write it as JSON")
    return cell
