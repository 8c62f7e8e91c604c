"""Reads the lines of text files as people save them: compressed or not, in the usual encodings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import chardet
from xopen import xopen

from megatron_rl.errors import InputError

MAX_ROW_CHARACTERS = 2**24
MAX_FILE_CHARACTERS = 2**36
MAX_PACKING_RATIO = 500  # Text packs about 5 times; deflate's limit, for a bomb, is near 1000.

_SAMPLE_BYTES = 2**24
_WINDOWS = "Windows-1252"
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def of(cls, path: Path, note: Callable[[str], None]) -> "TextFile":
        with xopen(path, "rb", threads=0) as file:
            start = file.read(_SAMPLE_BYTES)
        found = chardet.detect(start, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)
        encoding = found["encoding"] or "ascii"
        # A code page would garble the UTF-8 of a mixed file, so its other lines are to be refused.
        is_mixed = encoding == _WINDOWS and not start.decode("utf-8", "ignore").isascii()
        if encoding == "ascii" or is_mixed:
            return cls(path, "utf-8")
        if encoding == _WINDOWS:
            note(f"{path} is not UTF-8, and was read as {_WINDOWS}")
        return cls(path, encoding)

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
                        f"{path}, line {number}: not {self.encoding} text; save it as UTF-8"
                    ) from None
                yield line.lstrip("\ufeff")
