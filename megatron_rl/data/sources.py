"""From what a flag names, to rows: files, folders, globs and hub data sets."""

import glob
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.data.arrow_rows import HUB_PREFIX, dataset_rows, read_hub_rows, read_parquet_rows
from megatron_rl.data.json_rows import MAX_DOCUMENT_CHARACTERS, read_json_document, read_json_lines
from megatron_rl.data.table_rows import read_table_rows
from megatron_rl.data.text_files import TextFile
from megatron_rl.errors import InputError
from megatron_rl.util.given import Given
from megatron_rl.util.numpy_values import without_numpy
from megatron_rl.util.text import excerpt

Rows = Iterable[tuple[int, Any]]

_DATA_FILE = re.compile(r"\.(parquet|(jsonl|ndjson|json|csv|tsv)(\.gz)?)$", re.IGNORECASE)
_JSON_FILE = re.compile(r"jsonl?(\.gz)?$", re.IGNORECASE)


@dataclass(frozen=True)
class RowSource:
    name: str
    unit: str  # What the rows' numbers count.
    rows: Rows

    def refusal(self, number: int, cause: object) -> InputError:
        return InputError(f"{self.name}, {self.unit} {number}: {cause}")


def open_sources(
    source: str, known: Collection[str], note: Callable[[str], None]
) -> Iterator[RowSource]:
    """`known` are the columns of the prompt's text. A table's header has one of them."""
    if isinstance(source, Given):
        rows = source.value
        is_listed = isinstance(rows, list | tuple)
        numbered = enumerate(map(without_numpy, rows), 1) if is_listed else dataset_rows(rows)
        yield RowSource(str(source), "row", numbered)
        return
    if source.startswith(HUB_PREFIX):
        yield RowSource(source, "row", read_hub_rows(source))
        return
    for path in _files(source, note):
        with _refusing_damage(path):
            unit, rows = _open(path, known, note)
        yield RowSource(str(path), unit, _guarded(rows, path))


def check_present(source: str) -> None:
    """Refuses a path that matches no file, without reading any."""
    if not (isinstance(source, Given) or source.startswith((HUB_PREFIX, "builtin:"))):
        _files(source, lambda note: None)


def _files(source: str, note: Callable[[str], None]) -> list[Path]:
    path = Path(source).expanduser()
    try:
        if path.is_file():
            return [path]
    except OSError as error:
        raise InputError(f"cannot read {excerpt(source)}: {error.strerror}") from None
    if path.is_dir():
        return _files_in(path, note)
    found = glob.glob(str(path), recursive=True)  # noqa: PTH207 - may be absolute
    matches = dict.fromkeys(map(Path, sorted(found)))
    if not matches:
        hint = f"; for a hub data set, write {HUB_PREFIX}{source}" if not path.suffix else ""
        raise InputError(f"no file matches {source}{hint}")
    # `**` matches a folder and also all that is in it.
    outermost = [match for match in matches if not any(p in matches for p in match.parents)]
    return [file for m in outermost for file in (_files_in(m, note) if m.is_dir() else [m])]


def _files_in(folder: Path, note: Callable[[str], None]) -> list[Path]:
    found = sorted(folder.rglob("*"))
    inside = [p for p in found if p.is_file() and "/." not in f"/{p.relative_to(folder)}"]
    if others := [p.name for p in inside if not _DATA_FILE.search(p.name)]:
        note(f"not read in {folder}: {excerpt(', '.join(others))}")
    if len(others) == len(inside):
        raise InputError(f"{folder} holds no JSON Lines, JSON, Parquet, CSV or TSV file")
    return [p for p in inside if _DATA_FILE.search(p.name)]


def _open(path: Path, known: Collection[str], note: Callable[[str], None]) -> tuple[str, Rows]:
    """Returns what the rows' numbers count, and the rows. The content says which format it is."""
    with path.open("rb") as stored:
        magic = stored.read(4)
    if magic == b"PAR1":
        return "row", read_parquet_rows(path)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is an archive or a spreadsheet; unpack it, or save it as CSV")
    file = TextFile.of(path, note)
    first = next(filter(None, map(str.strip, file.lines(MAX_DOCUMENT_CHARACTERS))), "")
    # A first line that is neither, such as a comment, is judged by the file's name.
    if not (first in ("", "[") or first.startswith(("{", "[{")) or _JSON_FILE.search(path.name)):
        note(f"{path} is a table, so the numbers in it are read as text")
        return "line", read_table_rows(file, known)
    if first.startswith("[") or first == "{":
        return "row", read_json_document(file)
    return "line", read_json_lines(file)


def _guarded(rows: Rows, path: Path) -> Iterator[tuple[int, Any]]:
    with _refusing_damage(path):
        yield from rows


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # Each decompressor and Arrow have errors of their own.
        raise InputError(f"{path} is truncated or damaged: {excerpt(error, 200)}") from None
