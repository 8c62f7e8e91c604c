"""Saves and loads recordings. The file's extension picks the format."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from megatron_rl.data.compact import CompactSample
from megatron_rl.errors import InputError
from megatron_rl.replay.formats import FORMATS, Contents, Format
from megatron_rl.replay.rows import from_row, plain, to_row
from megatron_rl.samples import Sample
from megatron_rl.util.files import atomic_write
from megatron_rl.util.text import excerpt

T = TypeVar("T")

FORMAT_VERSION = 1


def save_rollouts(
    path: str | PathLike[str],
    samples: Iterable[Sample],
    *,
    metadata: Mapping[str, Any] | None = None,
    rollout_id: int = 0,
) -> None:
    """Writes a `.parquet` or `.pt` file, whole or not at all."""
    write_recording(Path(path), map(CompactSample.of, samples), metadata or {}, rollout_id)


def load_rollouts(path: str | PathLike[str]) -> tuple[list[Sample], dict[str, Any]]:
    """Returns the samples and the metadata. No code from the file is run."""
    samples, metadata = read_part(Path(path), lambda sample: sample)
    return list(samples.values()), metadata


def write_recording(
    path: Path, samples: Iterable[CompactSample], metadata: Mapping[str, Any], rollout_id: int
) -> None:
    write = _format_of(path).write
    header = {
        "format_version": FORMAT_VERSION,
        "rollout_id": int(rollout_id),
        "metadata": plain(metadata, "metadata"),
    }
    with atomic_write(path) as file:
        write(header, map(to_row, samples), file)


def read_part(
    path: Path, keep: Callable[[Sample], T], part: int = 0, parts: int = 1
) -> tuple[dict[int, T], dict[str, Any]]:
    """Returns what `keep` makes of each sample in one part of the file, by place, and the metadata.

    `keep` may refuse a sample by raising InputError.
    """
    read = _format_of(path).read
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read the recording {path}: {error.strerror}") from None
    kept = {}
    with file:
        with _refusing_damage(path):
            contents = read(file, _check_header)
        places = range(contents.count * part // parts, contents.count * (part + 1) // parts)
        for place, row in _rows(path, contents, places):
            try:
                kept[place] = keep(from_row(row, place))
            except (InputError, OverflowError) as error:
                raise InputError(f"{path}, sample {place}: {error}") from None
    return kept, dict(contents.header.get("metadata") or {})


def _rows(path: Path, contents: Contents, places: range) -> Iterator[tuple[int, Any]]:
    with _refusing_damage(path):
        yield from zip(places, contents.rows(places), strict=True)


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # Damage shows as nearly any error, depending on where it falls.
        raise InputError(f"{path} is truncated or damaged ({excerpt(error, 160)})") from None


def _format_of(path: Path) -> Format:
    if path.suffix not in FORMATS:
        raise InputError(f"{path}: a recording's name must end in {' or '.join(FORMATS)}")
    return FORMATS[path.suffix]


def _check_header(header: Any) -> None:
    if not isinstance(header, dict) or not isinstance(header.get("metadata") or {}, dict):
        raise InputError("it is not a recording: a dict of 'samples' and 'metadata'")
    version = header.get("format_version", 1)  # slime and miles write none.
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise InputError(
            f"its format version is {excerpt(version, 20)}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade megatron_rl"
        )
