"""Everything in one checkpoint, sorted into state and what is not."""

import hashlib
import json
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from megatron_rl.audit.stored import StoredTensors, leaves, load_plain
from megatron_rl.checkpoint.manifest import (
    ADAPTER_FILES,
    MANIFEST,
    MODEL_FILES,
    RENDERING,
    read_content,
)
from megatron_rl.checkpoint.store import TRAIL_MARK
from megatron_rl.errors import InputError, NeverReadError
from megatron_rl.replay.recording import read_part
from megatron_rl.replay.rows import to_row, with_lists
from megatron_rl.util.text import excerpt

NOT_STATE = "logged metrics, timestamps, checksums, and the versions and paths of libraries"
_BOOKKEEPING = ("metrics", "files", "checksum")
_ORIGINS = ("transformers_version", "_name_or_path", "name_or_path", "is_local", "local_files_only")
_LAYOUT_ARGUMENTS = ("_parallel_size", "world_size")


class Digests:
    """Hashes the inputs on other threads, while they are being audited."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(max_workers=2)
        self._pending: dict[Path, Future[str]] = {}

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self._pending and path.is_file():
                self._pending[path] = self._threads.submit(sha256, path)

    def result(self) -> dict[str, str]:
        return {str(path): digest.result() for path, digest in sorted(self._pending.items())}

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


def sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


class CheckpointState:
    """A checkpoint of megatron_rl's or of Megatron-LM's. Its stored checksums are not read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, tuple[StoredTensors, str]] = {}
        self.values: dict[str, Any] = {}
        self.problems: dict[str, str] = {}
        files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
        self.paths = [folder / name for name in sorted(files)]

        is_ours = files & {TRAIL_MARK, f"{MODEL_FILES}/config.json"}
        expected = {".metadata", MANIFEST} if is_ours else {".metadata"}
        if MANIFEST in files:
            expected |= self._read(MANIFEST, self._read_manifest) or set()
        for name in sorted(expected - files - {TRAIL_MARK}):
            self.problems[name] = f"is missing from {folder}"
        for name in sorted(name for name in files if Path(name).name == ".metadata"):
            files -= self._read(name, partial(self._read_stored, Path(name).parent)) or set()
        for name in sorted(files - {MANIFEST, TRAIL_MARK, "metadata.json"}):
            if not name.endswith((".metadata", ".distcp", "/metadata.json")):
                self._read(name, partial(self._read_file, name))

    @property
    def layout(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in self.values.items()
            if key.startswith("trainer.layout.")
            or (key.startswith("args.") and key.endswith(_LAYOUT_ARGUMENTS))
        }

    def _read(self, name: str, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except NeverReadError as error:
            raise NeverReadError(f"{self.folder / name}: {error}") from None
        except Exception as error:  # Damage shows as nearly any error.
            self.problems[name] = f"cannot be read in {self.folder}: {excerpt(error, 200)}"
            return None

    def _read_manifest(self) -> set[str]:
        content = read_content(self.folder)
        # These tell releases apart, and not runs. The model's own config is compared as a file.
        content["identity"] = {
            name: value
            for name, value in content.get("identity", {}).items()
            if name != RENDERING and not name.startswith("the model's ")
        }
        self.values.update(leaves("", {k: v for k, v in content.items() if k not in _BOOKKEEPING}))
        return set(content["files"])

    def _read_stored(self, inner: Path) -> set[str]:
        stored = StoredTensors(self.folder / inner)
        self.tensors |= {_under(inner, key): (stored, key) for key in stored.tensors}
        for key in stored.objects:
            content = self._read(_under(inner, key), partial(stored.read_object, key))
            if key.startswith("common_state/") and content:  # Where `common.pt` was, from 0.17 on.
                self._add_common(inner, content[0])
            else:
                self.values.update(leaves(_under(inner, key), content))
        return {str(inner / name) for name in stored.files}

    def _read_file(self, name: str) -> None:
        path = self.folder / name
        if path.name == "common.pt":
            with path.open("rb") as file:
                self._add_common(Path(name).parent, load_plain(file))
        elif path.suffix == ".parquet":
            records, rest = read_part(path)
            rows = [with_lists(to_row(one)) for r in records.values() for one in r.segments()]
            self.values.update(leaves(f"{name}.samples", rows))
            self.values[f"{name}.prompts_drawn"] = rest["prompts_drawn"]
        elif path.parent.name == ADAPTER_FILES and path.suffix == ".safetensors":
            self.values.update(leaves(name, load_file(path)))  # So that a tolerance applies.
        elif path.parent.name == MODEL_FILES and path.name.endswith("config.json"):
            content = json.loads(path.read_bytes())
            self.values.update(leaves(name, {k: content[k] for k in content.keys() - _ORIGINS}))
        else:
            self.values[name] = f"SHA-256 {sha256(path)}"

    def _add_common(self, inner: Path, content: dict[str, Any]) -> None:
        self.values.update(leaves("", {_under(inner, k): v for k, v in content.items()}))


def _under(inner: Path, key: str) -> str:
    return f"{inner}/{key}" if inner.name else key
