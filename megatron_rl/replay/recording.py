"""Saves and loads recordings. The file's extension picks the format."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.replay.formats import FORMATS, Format
from megatron_rl.replay.rows import from_row, plain, to_row
from megatron_rl.samples import Sample
from megatron_rl.util.files import atomic_write
from megatron_rl.util.text import excerpt

FORMAT_VERSION = 1


def save_rollouts(
    path: str | PathLike[str],
    samples: Iterable[Sample],
    *,
    metadata: Mapping[str, Any] | None = None,
    rollout_id: int = 0,
) -> None:
    """Writes a `.parquet` or `.pt` file, whole or not at all."""
    write = _format_of(Path(path)).write
    content = {
        "format_version": FORMAT_VERSION,
        "rollout_id": int(rollout_id),
        "metadata": plain(metadata or {}, "metadata"),
        "samples": [to_row(sample) for sample in samples],
    }
    with atomic_write(Path(path)) as file:
        write(content, file)


def load_rollouts(path: str | PathLike[str]) -> tuple[list[Sample], dict[str, Any]]:
    """The samples and the metadata. No code from the file is run."""
    path = Path(path)
    read = _format_of(path).read
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read the recording {path}: {error.strerror}") from None
    try:
        with file:
            content = read(file, _check_header)
        if not isinstance(content.get("samples"), list):
            raise InputError("it has no list of 'samples'")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # Damage shows as nearly any error, depending on where it falls.
        raise InputError(f"{path} is truncated or damaged ({excerpt(error, 160)})") from None

    samples = []
    for place, row in enumerate(content["samples"]):
        try:
            samples.append(from_row(row, place))
        except (InputError, OverflowError) as error:
            raise InputError(f"{path}, sample {place}: {error}") from None
    return samples, dict(content.get("metadata") or {})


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
