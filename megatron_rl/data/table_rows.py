"""Reads CSV and TSV. The header is the first line that names a known column."""

import ast
import csv
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from megatron_rl.data.rows import LABEL_KEYS, column_name
from megatron_rl.data.text_files import MAX_ROW_CHARACTERS, numbered_lines
from megatron_rl.errors import InputError
from megatron_rl.text import excerpt

_DELIMITERS = ",;\t|"
_LINES_FOR_HEADER = 20
_NESTED = re.compile(r"""(\[\s*)?\{\s*["']""")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+")


def read_table_rows(file: TextIO, path: Path, known: Collection[str]) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    header_line, delimiter = _find_header(file, path, known)
    file.seek(0)
    lines = (line for _, line in islice(numbered_lines(file, path), header_line - 1, None))
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = header_line
    try:
        names = [name.strip() for name in next(reader)]
        named = [column_name(name) for name in names if name]
        if len(set(named)) < len(named):
            raise csv.Error("a column's name appears twice")
        line = header_line + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells):
                row = _to_row(names, cells)
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise csv.Error("a quote opens here, and takes in the next rows; double it")
                if delimiter == ";":
                    _check_points(row)
                yield line, row
            line = header_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}") from None


def _find_header(file: TextIO, path: Path, known: Collection[str]) -> tuple[int, str]:
    head = list(islice(numbered_lines(file, path), _LINES_FOR_HEADER))
    # A title may be a column's name on its own, so a line of several names wins.
    found = []
    for number, line in head:
        for delimiter in _DELIMITERS:
            cells = [
                column_name(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])
            ]
            if any(cell in known for cell in cells):
                names = sum(cell in known or cell in LABEL_KEYS for cell in cells)
                found.append((names, sum(map(bool, cells)) > 1, -number, len(cells), delimiter))
    if not found:
        raise InputError(
            f"{path}: none of its first {_LINES_FOR_HEADER} lines is a header with one of "
            f"{', '.join(sorted(known))}; add one, or name the column with --input-key"
        )
    *_, number, width, delimiter = max(found)
    return -number, delimiter if width > 1 else "\t" if ".tsv" in path.suffixes else ","


def _to_row(names: list[str], cells: list[str]) -> dict[str, Any]:
    if len(cells) < len(names) and any(names[len(cells) :]) or any(cells[len(names) :]):  # noqa: RUF021
        raise csv.Error(
            f"{len(cells)} fields under a header of {len(names)}, in {excerpt(cells, 80)}; "
            "quote a value that holds the separator"
        )
    if [cell.strip() for cell in cells] == names:
        raise csv.Error("the header appears again; remove it")
    return {name: _value(cell) for name, cell in zip(names, cells, strict=False) if name}


def _check_points(row: dict[str, Any]) -> None:
    """Where semicolons separate, a point may group thousands."""
    for name, value in row.items():
        if _GROUPED.fullmatch(str(value)) and column_name(name) in LABEL_KEYS:
            raise csv.Error(f"the label {value!r} is ambiguous; save the file with commas")


def _value(cell: str) -> Any:
    """A cell cannot nest, so messages and objects come as JSON, or as pandas prints them."""
    if _NESTED.match(cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(cell)))
        if cell.startswith("["):
            raise csv.Error(f"cannot read the list {excerpt(cell, 60)}; write it as JSON")
    return cell or None
