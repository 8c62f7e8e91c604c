"""Fetches a model from the Hugging Face hub file by file, as transformers does.

A name is `NAME` or `NAME@REVISION`. The libraries do the caching, the retries and the advice.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import (
    hf_hub_download,
    is_offline_mode,
    list_repo_files,
    try_to_load_from_cache,
)
from huggingface_hub.errors import RemoteEntryNotFoundError
from transformers.utils import cached_file

from megatron_rl.errors import InputError
from megatron_rl.util.text import excerpt

_SMALL_FILES = [
    *("*.json", "*.jinja", "*.txt", "*.model*", "*.tiktoken", "*.py"),
    *("LICENSE*", "NOTICE*"),
]
# What is asked for where the hub gives no listing, as some mirrors do.
_USUAL_FILES = [
    *("generation_config.json", "model.safetensors.index.json", "adapter_config.json"),
    *("chat_template.jinja", "chat_template.json", "LICENSE", "NOTICE"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model"),
    "tokenizer_config.json",
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
]
_THREADS = 8


def is_hub_name(name: str) -> bool:
    return not (name.startswith((".", "/", "~")) or Path(name).exists())


def split_revision(name: str) -> tuple[str, str | None]:
    repository, at, revision = name.partition("@")
    return repository, revision if at else None


def find_commit(name: str) -> str:
    """Returns the commit that a hub name means now or, without the hub, meant at its last use."""
    return _fetch_config(name).name


def find_folder(name: str) -> Path:
    """Returns the model's folder. For a name on the hub, it downloads all but the weights."""
    if Path(name).is_dir():
        return Path(name)
    if not is_hub_name(name):
        raise InputError(f"--hf-checkpoint {name} is not a folder")
    folder = _fetch_config(name)
    if is_offline_mode():
        return folder
    listed = _listed(name, folder.name)
    if _is_filled(folder):  # transformers would load it, whatever the hub now says.
        with suppress(InputError):
            fetch(name, folder.name, listed)
    else:
        files = listed or _USUAL_FILES
        fetch(name, folder.name, [file for file in files if file != "tokenizer_config.json"])
        fetch(name, folder.name, ["tokenizer_config.json"])  # Last, as it marks the folder filled.
    return folder


def cached_folder(name: str) -> Path | None:
    """Returns the folder of a hub name whose config is in the cache. It never asks the hub."""
    repository, revision = split_revision(name)
    with suppress(ValueError):  # It is no valid name.
        found = is_hub_name(name) and try_to_load_from_cache(
            repository, "config.json", revision=revision
        )
        return Path(found).parent if isinstance(found, str) else None
    return None


def fetch(name: str, commit: str, files: Sequence[str]) -> None:
    """Puts in the commit's folder those of the files that the model has."""

    def download(file: str) -> None:
        with suppress(RemoteEntryNotFoundError):
            hf_hub_download(split_revision(name)[0], file, revision=commit)

    with _advice_kept(name), ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(download, files))


def _fetch_config(name: str) -> Path:
    """Returns the cache's folder for the revision, which is named after its commit."""
    repository, revision = split_revision(name)
    if revision == "":
        raise InputError(f"--hf-checkpoint {name} needs a branch, tag or commit after its @")
    if Path(repository).is_dir():
        raise InputError(
            f"--hf-checkpoint {name} has a revision, but {repository} is a folder; leave it out"
        )
    with _advice_kept(name):
        config = cached_file(repository, "config.json", revision=revision)
    if config is None:
        raise InputError(f"--hf-checkpoint {name} has no config.json; is it a Hugging Face model?")
    return Path(config).parent


def _listed(name: str, commit: str) -> list[str]:
    try:
        files = list_repo_files(split_revision(name)[0], revision=commit)
    except Exception:  # transformers too goes on without a listing.
        return []
    return [
        file
        for file in files
        if Path(file).parent.name in ("", "additional_chat_templates")
        and any(fnmatch(file, pattern) for pattern in _SMALL_FILES)
    ]


def _is_filled(folder: Path) -> bool:
    """Whether both the tokenizer and the model have been loaded from it before."""
    has_model = (folder / "generation_config.json").exists() or any(folder.glob("*.safetensors"))
    return has_model and (folder / "tokenizer_config.json").exists()


@contextmanager
def _advice_kept(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        advice = excerpt(" ".join(str(error).split()), 900)
        raise InputError(
            f"--hf-checkpoint {name} is no folder, and the hub did not serve it: {advice}"
        ) from None
