"""Careful writing of files."""

import filecmp
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from megatron_rl.errors import InputError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A reader finds the old file or the whole new one, whenever the writer dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno:  # A failed write names no file, and a failed open the hidden one.
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(template: str) -> None:
    """Removes what a killed `atomic_write` left of the files that a path or its template names."""
    path = Path(template).absolute()
    pattern = glob.escape(str(path.with_name(f".{path.name}"))).replace("{rollout_id}", "*")
    for leftover in glob.glob(f"{pattern}.[0-9]*.partial"):  # noqa: PTH207 - it is absolute
        if Path(leftover).is_file():
            Path(leftover).unlink(missing_ok=True)


def superseded_path(path: Path) -> Path:
    """Returns a free name beside it, for something that is in the way and must be kept."""
    names = (path.with_name(f"superseded_{number}_{path.name}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def keeping_earlier(path: Path) -> Iterator[None]:
    """Moves a file aside while another is written there, and for good unless they are equal."""
    earlier = path.rename(superseded_path(path)) if path.is_file() else None
    try:
        yield
    finally:
        if earlier and (not path.exists() or filecmp.cmp(earlier, path, shallow=False)):
            earlier.replace(path)


def flush_to_disk(path: Path) -> None:
    """Flushes a file's content, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_writable(folder: Path, flag: str) -> None:
    """Finds out at start-up, and without creating it, whether a folder can be written."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{flag}: {existing} is a file, where a folder is needed")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{flag}: cannot write in {existing}")


def fill_template(template: str, rollout_id: int | str) -> Path:
    return Path(template.replace("{rollout_id}", str(rollout_id)))
