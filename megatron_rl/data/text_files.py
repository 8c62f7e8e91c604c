"""Opens text files as people save them: gzipped or not, and in the usual encodings."""

import codecs
import gzip
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from megatron_rl.errors import InputError

MAX_ROW_CHARACTERS = 2**24
MAX_FILE_BYTES = 2**36  # Once unpacked.
MAX_PACKING_RATIO = 500  # Text packs about 5 times; deflate's limit, for a bomb, is near 1000.

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_CHUNK = 2**20


@contextmanager
def open_text(path: Path, note: Callable[[str], None]) -> Iterator[TextIO]:
    """Any line ending reads as a newline."""
    with path.open("rb") as raw:
        is_packed = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        file: Any = gzip.GzipFile(fileobj=raw) if is_packed else raw
        encoding = _encoding(file, path)
        if encoding == "cp1252":
            note(f"{path} is not UTF-8, and was read as Windows-1252")
        file.seek(0)
        yield io.TextIOWrapper(file, encoding)


def numbered_lines(file: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: over the limit of {MAX_ROW_CHARACTERS:,} characters"
            )
        yield number, line


def _encoding(file: Any, path: Path) -> str:
    start = file.read(4)
    marked = next((name for marks, name in _MARKS if start.startswith(marks)), None)
    if marked is None and len(start) == 4 and 0 in start[:2]:
        marked = "utf-16-be" if start[0] == 0 else "utf-16-le"
    line = _first_bad_line(file, path, marked or "utf-8")
    if line is None:
        return marked or "utf-8"
    # A file with any UTF-8 in it is damaged or mixed, and a code page would garble that part.
    is_other = marked is None and not any(map(_UTF8_SEQUENCE.search, _chunks(file, path)))
    if is_other and _first_bad_line(file, path, "cp1252") is None:
        return "cp1252"
    raise InputError(f"{path}, line {line}: not {marked or 'utf-8'} text; save it as UTF-8")


def _first_bad_line(file: Any, path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in _chunks(file, path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None


def _chunks(file: Any, path: Path) -> Iterator[bytes]:
    limit = min(MAX_FILE_BYTES, MAX_PACKING_RATIO * path.stat().st_size + 2**26)
    file.seek(0)
    while chunk := file.read(_CHUNK):
        if file.tell() > limit:
            raise InputError(f"{path} holds over {limit:,} bytes, the limit; unpack or split it")
        yield chunk
