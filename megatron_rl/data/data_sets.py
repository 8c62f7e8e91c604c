"""Loads one split of a data set, so that a run never trains on what is held out.

`datasets` does the loading: from the hub, or from a folder that it has described.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rows.images import ImagePaths
from megatron_rl.util.text import excerpt

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

HUB_PREFIX = "hf:"
SAVED_METADATA = ("state.json", "dataset_info.json", "dataset_dict.json")

# A split may be a slice or a sum, as in train[:10] or train+test.
_ADDRESS = re.compile(
    r"(?P<name>[^@:]+)(@(?P<revision>[^@:\[+]+))?(:(?P<config>[^@]*))?(@(?P<split>[^@]+))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SPLIT = re.compile(r"[\w.]+")


@dataclass(frozen=True)
class SplitChoice:
    held_out: bool
    note: Callable[[str], None]

    def among(self, splits: Collection[str], source: object, mend: str) -> str:
        """An evaluation set that has one split takes it, whatever its name."""
        wanted = ["test", "validation"] if self.held_out else ["train"]
        names = [str(split) for split in splits]
        found = [name for name in wanted if name in names]
        if not found and not (self.held_out and len(names) == 1):
            raise InputError(
                f"{source} has no split named {' or '.join(wanted)}, only "
                f"{excerpt(', '.join(names))}; {mend}"
            )
        chosen = (found or names)[0]
        if others := [name for name in names if name != chosen]:
            self.note(f"{source}: the split {chosen} is read, and not {excerpt(', '.join(others))}")
        return chosen


def split_of(path: Path) -> str | None:
    """Returns what a partition named `split` says, or else the outermost name that says any."""
    for key, _, value in (part.partition("=") for part in path.parent.parts):
        if value and key.lower() == "split":
            return _SPLITS.get(value.lower(), value)
    # Another partition, such as topic=unit_test, names no split.
    for part in (part for part in path.parts if "=" not in part):
        words = (re.sub("(data)?(set)?$", "", word.lower()) for word in _WORD.findall(part))
        if len(named := {_SPLITS[word] for word in words if word in _SPLITS}) == 1:
            return named.pop()
    return None


def check_one_split(files: list[Path], source: object, mend: str) -> None:
    """Refuses files that would be read together, though their names tell splits apart."""
    base = os.path.commonpath(files)
    paths = [file.relative_to(base) for file in files]
    values = {part.partition("=")[2].lower() for path in paths for part in path.parent.parts}
    for names in (map(split_of, paths), map(_SPLITS.get, values)):
        if len(splits := sorted(set(filter(None, names)))) > 1:
            raise InputError(f"{source} mixes the splits {excerpt(', '.join(splits))}; {mend}")


@dataclass(frozen=True)
class _Address:
    """`hf:NAME[@REVISION][:CONFIG][@SPLIT]`."""

    name: str
    revision: str | None
    config: str | None
    split: str | None

    @classmethod
    def of(cls, source: str) -> "_Address":
        """In `hf:NAME@WORD`, the word is a split if the data set has one so named."""
        if not (found := _ADDRESS.fullmatch(source.removeprefix(HUB_PREFIX))):
            raise InputError(f"{source} must be {HUB_PREFIX}NAME[@REVISION][:CONFIG][@SPLIT]")
        address, word = cls(**found.groupdict()), found["revision"]
        is_lone = word and found["config"] is None and not found["split"]
        if is_lone and _SPLIT.fullmatch(word) and not _COMMIT.fullmatch(word):
            as_split = replace(address, revision=None, split=word)
            if address.is_local or word in as_split._splits():
                return as_split
        if word and address.is_local:
            raise InputError(f"{source} has a revision, but {address.name} is a folder")
        return address

    def __str__(self) -> str:
        parts = {"": self.name, "@": self.revision, ":": self.config}
        text = "".join(mark + part for mark, part in parts.items() if part)
        return HUB_PREFIX + text + (f"@{self.split}" if self.split else "")

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    def builder(self) -> Any:
        """Downloads no data. For a data set on the hub, its `hash` is the commit."""
        from datasets import load_dataset_builder
        from datasets.packaged_modules.cache.cache import Cache

        builder = load_dataset_builder(self.name, self.config or None, revision=self.revision)
        # Without the hub, `datasets` takes what it cached last, whichever revision was asked for.
        if isinstance(builder, Cache) and self.revision not in (None, "main", builder.hash):
            raise InputError(
                f"cannot load {self}: the hub does not answer, and the cache gives only its "
                f"latest commit, {builder.hash}; connect to the hub, or name that commit"
            )
        return builder

    def _splits(self) -> list[str]:
        builder = self.builder()
        return ["all", *map(str, builder.config.data_files or builder.info.splits or ())]


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    has_state, has_info, has_splits = ((folder / name).is_file() for name in SAVED_METADATA)
    return has_splits or (has_state and has_info)


def has_configs(folder: Path) -> bool:
    """Whether its README says which files make up the data set, and how to read them."""
    from huggingface_hub import DatasetCard

    if not (card := folder / "README.md").is_file():
        return False
    with _loading(card):
        return bool(DatasetCard(card.read_text("utf-8", "replace")).data.get("configs"))


def load_folder(folder: Path, choice: SplitChoice) -> Any:
    from datasets import load_dataset, load_from_disk

    if is_saved(folder):
        mend = f"name a split's own folder, {folder}/SPLIT"
        with _loading(folder):
            return _one_split(load_from_disk(str(folder)), choice, folder, mend)
    mend = f"to choose, write {HUB_PREFIX}{folder}[:CONFIG][@SPLIT]"
    with _loading(folder, f"; {mend}"):
        return _one_split(load_dataset(str(folder.absolute())), choice, folder, mend)


def load_from_hub(source: str, choice: SplitChoice) -> Any:
    from datasets import load_from_disk

    with _loading(source):
        address = _Address.of(source)
        if is_saved(Path(address.name)):  # A builder would take any stray Arrow file for rows.
            loaded = load_from_disk(str(Path(address.name, address.split or "")))
        else:
            builder = address.builder()
            if files := not address.split and (builder.config.data_files or {}).get("train"):
                mend = f"to train on them all, write {replace(address, split='train')}"
                check_one_split(list(map(Path, files)), source, mend)
            builder.download_and_prepare()
            loaded = builder.as_dataset(address.split)
    return _one_split(loaded, choice, source, f"name one, as in {replace(address, split='SPLIT')}")


def with_commit(source: str) -> str:
    """Returns an `hf:` source with the commit that it means now, or as it is if it has none."""
    with _loading(source):
        address = _Address.of(source)
        commit = "" if address.is_local else address.builder().hash
    return str(replace(address, revision=commit)) if _COMMIT.fullmatch(commit) else source


def _one_split(loaded: Any, choice: SplitChoice, source: object, mend: str) -> Any:
    return loaded[choice.among(loaded, source, mend)] if isinstance(loaded, Mapping) else loaded


@contextmanager
def _loading(source: object, mend: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The library's errors share no base class.
        cause = " ".join(f"{error} {error.__cause__ or ''}".split())
        raise InputError(f"cannot load {source}: {excerpt(cause, 400)}{mend}") from None


def image_paths_of(source: str) -> ImagePaths:
    """A stranger's rows must not name this machine's files, which would go into the logs."""
    from datasets.config import HF_DATASETS_CACHE
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(re.split("[@:]", source.removeprefix(HUB_PREFIX))[0]).absolute()
    if folder.is_dir():
        return ImagePaths(folder)
    caches = tuple(Path(cache).absolute() for cache in (HF_HUB_CACHE, HF_DATASETS_CACHE))
    return ImagePaths(caches[0], caches)
