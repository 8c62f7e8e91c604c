"""From what a flag names, to rows: files, folders, globs and hub data sets."""

import glob
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from megatron_rl.data.json_rows import read_json_rows
from megatron_rl.data.table_rows import read_table_rows
from megatron_rl.data.text_files import open_text
from megatron_rl.errors import InputError
from megatron_rl.text import excerpt

HUB_PREFIX = "hf:"
_DATA_FILE = re.compile(r"\.(parquet|(jsonl|ndjson|json|csv|tsv)(\.gz)?)$", re.IGNORECASE)
_NOT_IN_JSON = re.compile(r"timestamp|date\d|time\d|duration|decimal|binary|map<")


@dataclass(frozen=True)
class RowSource:
    name: str
    unit: str  # What the rows' numbers count.
    rows: Iterable[tuple[int, Any]]

    def refusal(self, number: int, cause: object) -> InputError:
        return InputError(f"{self.name}, {self.unit} {number}: {cause}")


def open_sources(
    source: str, known: Collection[str], note: Callable[[str], None]
) -> Iterator[RowSource]:
    """`known` are column names, by which a table's header is found."""
    if source.startswith(HUB_PREFIX):
        yield RowSource(source, "row", _hub_rows(source))
        return
    for path in _files(source, note):
        try:
            with path.open("rb") as file:
                magic = file.read(4)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise InputError(f"{path} is an archive or a spreadsheet; unpack it, or save it as CSV")
        rows = _parquet_rows(path) if magic == b"PAR1" else _text_rows(path, known, note)
        yield RowSource(str(path), "row" if magic == b"PAR1" else "line", _guarded(rows, path))


def _files(source: str, note: Callable[[str], None]) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 - may be absolute
        if not matches:
            hint = f"; for a hub data set, write {HUB_PREFIX}{source}" if not path.suffix else ""
            raise InputError(f"no file matches {source}{hint}")
        return [file for match in matches for file in _files(match, note)]
    inside = [
        p for p in sorted(path.rglob("*")) if p.is_file() and "/." not in f"/{p.relative_to(path)}"
    ]
    if others := [p.name for p in inside if not _DATA_FILE.search(p.name)]:
        note(f"not read in {path}: {excerpt(', '.join(others))}")
    if len(others) == len(inside):
        raise InputError(f"{path} holds no JSON Lines, JSON, Parquet, CSV or TSV file")
    return [p for p in inside if _DATA_FILE.search(p.name)]


def _text_rows(
    path: Path, known: Collection[str], note: Callable[[str], None]
) -> Iterator[tuple[int, Any]]:
    with open_text(path, note) as file:
        start = file.read(2**16).lstrip("\ufeff \t\n")
        file.seek(0)
        # A first line that is neither, such as a comment, is judged by the file's name.
        is_named_json = re.search(r"json[l]?(\.gz)?$", path.name.lower())
        if start.startswith(("{", "[{")) or not start or is_named_json:
            yield from read_json_rows(file, path)
        else:
            note(f"{path} is a table, so the numbers in it are read as text")
            yield from read_table_rows(file, path, known)


def _parquet_rows(path: Path) -> Iterator[tuple[int, Any]]:
    with pq.ParquetFile(path) as file:
        batches = file.iter_batches(batch_size=1024, use_threads=False)
        yield from enumerate((row for batch in batches for row in _plain_rows(batch)), 1)


def _plain_rows(batch: Any) -> list[Any]:
    """Dates and the like become text, so that a recording can hold every column."""
    if _NOT_IN_JSON.search(str(batch.schema.types)):
        return json.loads(json.dumps(batch.to_pylist(), default=str))
    return batch.to_pylist()


def _hub_rows(source: str) -> Iterator[tuple[int, Any]]:
    """`hf:NAME[:CONFIG][@SPLIT]`."""
    try:
        from datasets import load_dataset
    except ImportError:
        raise InputError(f"{source} needs the datasets library; pip install datasets") from None
    address, _, split = source.removeprefix(HUB_PREFIX).partition("@")
    name, _, config = address.partition(":")
    try:
        dataset = load_dataset(name, config or None, split=split or "train")
    except Exception as error:  # Its errors share no base class.
        raise InputError(f"cannot load {source}: {excerpt(error, 300)}") from None
    batches = dataset.with_format("arrow").iter(1024)
    yield from enumerate((row for batch in batches for row in _plain_rows(batch)), 1)


def _guarded(rows: Iterator[tuple[int, Any]], path: Path) -> Iterator[tuple[int, Any]]:
    try:
        yield from rows
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise InputError(f"{path} is truncated or damaged: {excerpt(error, 200)}") from None
