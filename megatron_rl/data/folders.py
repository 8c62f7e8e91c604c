"""Finds what to read in a folder or under a glob, as `datasets` and pyarrow would."""

import glob
import re
from collections import defaultdict
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from megatron_rl.data.data_sets import (
    HUB_PREFIX,
    SAVED_METADATA,
    SplitChoice,
    check_one_split,
    has_configs,
    is_saved,
    split_of,
)
from megatron_rl.errors import InputError
from megatron_rl.util.text import excerpt

_MEND = "name the files to read, or a glob"
_DATA_FILE = re.compile(r"\.(parquet|arrow|(jsonl|ndjson|json|csv|tsv)(\.gz)?)$", re.IGNORECASE)


def matches_of(source: str) -> list[Path]:
    """Returns the files and folders that a path or a glob names."""
    path = Path(source).expanduser()
    try:
        if path.is_file() or path.is_dir():
            return [path]
    except OSError as error:
        raise InputError(f"cannot read {excerpt(source)}: {error.strerror}") from None
    found = glob.glob(str(path), recursive=True)  # noqa: PTH207 - may be absolute
    matches = dict.fromkeys(map(Path, sorted(found)))
    if not matches:
        hint = f"; for a hub data set, write {HUB_PREFIX}{source}" if not path.suffix else ""
        raise InputError(f"no file matches {source}{hint}")
    # `**` matches a folder and also all that is in it.
    return [match for match in matches if not any(p in matches for p in match.parents)]


def parts_of(match: Path, choice: SplitChoice) -> list[Path]:
    """Returns the files to read, and the folders that `datasets` loads whole."""
    if not match.is_dir() or is_saved(match) or has_configs(match):
        return [match]
    inside = [p for p in sorted(match.rglob("*")) if p.is_file() and not _under(match, p, ".")]
    # Spark and Delta keep their own files in folders such as _temporary.
    files = [p for p in inside if _DATA_FILE.search(p.name) and not _under(match, p.parent, "_")]
    splits = _splits(match, files)
    if not splits:
        raise InputError(f"{match} holds no JSON Lines, JSON, Parquet, Arrow, CSV or TSV file")
    chosen = splits[choice.among(splits, match, _MEND)]
    check_one_split(chosen, match, _MEND)
    in_splits = {file for split in splits.values() for file in split}
    if others := [p.name for p in inside if p not in in_splits and not is_saved(p.parent)]:
        choice.note(f"not read in {match}: {excerpt(', '.join(others))}")
    return list(dict.fromkeys(_part(match, file) for file in chosen))


def partition_columns(source: str, parts: list[Path]) -> dict[Path, dict[str, Any]]:
    """Returns the columns that Parquet files have in their folders' names, such as level=3."""
    path = Path(source).expanduser()
    base = path if path.exists() else Path(*takewhile(lambda p: not glob.has_magic(p), path.parts))
    files = [p for p in parts if p.suffix == ".parquet" and "=" in str(p.relative_to(base).parent)]
    if not files:
        return {}
    from pyarrow import dataset  # It is slow to import.

    names, root = [str(file.absolute()) for file in files], str(base.absolute())
    fragments = dataset.dataset(names, partitioning="hive", partition_base_dir=root).get_fragments()
    keys = (dataset.get_partition_keys(fragment.partition_expression) for fragment in fragments)
    return dict(zip(files, keys, strict=True))


def _splits(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    from datasets.data_files import DEFAULT_PATTERNS_ALL, get_data_patterns

    found = {}
    if not any("=" in str(file.relative_to(folder).parent) for file in files):
        found = _resolved(get_data_patterns(glob.escape(str(folder.resolve()))), folder, files)
    # `datasets` knows neither partitions nor capitals, and a train.py makes a split of no data.
    named = _named_splits(folder, files)
    if len(named) > len(found) or (named and list(found) == ["train"]):
        return named
    return found or _resolved(DEFAULT_PATTERNS_ALL, folder, files)


def _resolved(patterns: dict[Any, Any], folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    from datasets.data_files import resolve_pattern

    base, splits = folder.resolve(), {}
    for split, own in patterns.items():
        found: set[str] = set()
        for pattern in own:
            with suppress(FileNotFoundError):
                found.update(resolve_pattern(pattern, glob.escape(str(base))))
        splits[str(split)] = [f for f in files if str(base / f.relative_to(folder)) in found]
    return {split: own for split, own in splits.items() if own}


def _named_splits(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    splits = defaultdict(list)
    for file in files:
        if file.name not in SAVED_METADATA and (split := split_of(file.relative_to(folder))):
            splits[split].append(file)
    return splits


def _under(folder: Path, path: Path, prefix: str) -> bool:
    return any(part.startswith(prefix) for part in path.relative_to(folder).parts)


def _part(folder: Path, file: Path) -> Path:
    """A file that `save_to_disk` wrote stands for its whole data set."""
    outermost_first = (folder / parent for parent in reversed(file.relative_to(folder).parents))
    return next(filter(is_saved, outermost_first), file)
