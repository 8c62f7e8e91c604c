"""Refuses a run that would change or move one of its inputs, or a file that no run wrote."""

import glob
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import yaml

from megatron_rl.checkpoint.manifest import MANIFEST
from megatron_rl.checkpoint.store import TRACKER, TRAINER_META, Store
from megatron_rl.config import Config, SavingConfig
from megatron_rl.config.flag_parser import PATH_WORDS
from megatron_rl.config.sections import OWN_FLAGS
from megatron_rl.config.settings import flag_name
from megatron_rl.config.tasks import of_task
from megatron_rl.errors import InputError
from megatron_rl.metrics.files import (
    CONFIG_FILE,
    METRICS_FILE,
    SAMPLES_FILE,
    STATUS_FILE,
    WARNINGS_FILE,
)
from megatron_rl.models.export import check_export_folder
from megatron_rl.util.files import fill_template

_LINE_FILES = [
    f"{prefix}{name}"
    for name in (METRICS_FILE, SAMPLES_FILE, WARNINGS_FILE)
    for prefix in ("", "superseded_")
]
_NOT_INPUTS = ("save", "load", "save_hf", "save_lora", "tensorboard_dir", "save_debug_rollout_data")
_ALWAYS_STORED = {"train-backend", "adam-beta1", "make-vocab-size-divisible-by", "seed"}
_HEAD_BYTES = 2**20


def check_export_folders(
    config: Config, steps: int, model: Path, models: Mapping[str, str | None]
) -> None:
    saving = config.saving
    exports = saving.exports_at(steps, steps)
    for own, export in exports.items():
        check_export_folder(export, own)
        others = {
            "--save": saving.save,
            "--tensorboard-dir": saving.tensorboard_dir,
            "--save-debug-rollout-data": config.replay.save_debug_rollout_data,
            "--hf-checkpoint": str(model),
            "--lora-adapter-path": config.adapter.lora_adapter_path,
            "--chat-template": config.data.chat_template,
            **{
                of_task(task, "--reward-model"): own.reward.reward_model
                for task, own in config.by_task.items()
            },
            **models,
            **{flag: str(folder) for flag, folder in exports.items() if flag != own},
        }
        for flag, other in others.items():
            if other and Path(other).resolve().is_relative_to(export.resolve()):
                raise InputError(f"{flag} is in {own} {export}; give the export its own folder")


def foreign_files(config: Config) -> Iterator[str]:
    """Yields a problem for each. An export's folder has checks of its own."""
    inputs = list(_inputs(config))
    for flag, path, is_ours in _outputs(config.saving, config.replay.save_debug_rollout_data):
        mend = f"move it, or choose another {flag}"
        places = {path.resolve(), path.parent.resolve()}
        readers = [name for name, read in inputs if read == path.resolve()]
        if path.suffix in (".jsonl", ".parquet"):  # A resume would find it among the rows.
            readers += [name for name, read in inputs if read in places and name.endswith("-data")]
        if readers:
            yield f"{readers[0]} reads {path}, which {flag} writes; {mend}"
        elif path.is_file() and (path.is_symlink() or not _holds(is_ours, path)):
            yield f"{flag} would change {path}, which this run did not write; {mend}"
    if config.saving.save:
        yield from _foreign_checkpoints(Store(Path(config.saving.save)), config.batch.train_iters)


def _inputs(config: Config) -> Iterator[tuple[str, Path]]:
    for name, flag in OWN_FLAGS.items():
        if flag.metavar not in PATH_WORDS or name in _NOT_INPUTS:
            continue
        for given in config.paths(name):
            word = str(Path(given).expanduser())
            found = _matches(word) if "{rollout_id}" in word else [word]
            for path in (*found, *glob.glob(word, recursive=True)):  # noqa: PTH207
                yield flag_name(name), Path(path).resolve()


def _outputs(
    saving: SavingConfig, recordings: str | None
) -> Iterator[tuple[str, Path, Callable[[Path], bool]]]:
    """Yields each path that the run may write, with the test for whether a run wrote it."""
    for path in _matches(recordings) if recordings else ():
        yield "--save-debug-rollout-data", path, _is_recording
    if not saving.save:
        return
    store = Store(Path(saving.save))
    tests = dict.fromkeys(_LINE_FILES, _has_steps)
    tests |= {CONFIG_FILE: _is_resolved_config, STATUS_FILE: _is_status}
    tests[TRAINER_META] = lambda path: "sample_strategy_state" in json.loads(_head(path))
    if (store.root / TRACKER).is_symlink():  # Its content is the user's to edit.
        tests[TRACKER] = lambda path: False
    is_run = _holds_a_run(store)
    for name, test in tests.items():
        yield "--save", store.root / name, test if is_run else lambda path: False
    for path in _matches(store.trail_template) if saving.audit_trail else ():
        yield "--save", path, _is_recording if is_run else lambda path: False


def _foreign_checkpoints(store: Store, steps: int | None) -> Iterator[str]:
    """With a tracker, it is for the resume to say what is wrong with the folder."""
    for path in [] if (store.root / TRACKER).exists() else sorted(store.root.glob("iter_*")):
        is_step = re.fullmatch(r"iter_\d{7}", path.name)
        is_ahead = is_step and int(path.name[5:]) <= (steps or 10**7)
        if is_ahead and not (path / MANIFEST).exists():
            yield (
                f"--save would move {path}, which this run did not write; move it, or choose "
                "another --save"
            )


def _holds_a_run(store: Store) -> bool:
    """A copy of a run's settings, or of its metrics, does not make a folder a run's."""
    root = store.root
    has_logs = (root / METRICS_FILE).exists() or any(root.glob("tensorboard/*.megatron_rl"))
    has_settings = _holds(_is_resolved_config, root / CONFIG_FILE)
    return bool(store.steps() or _holds(_is_status, root / STATUS_FILE)) or (
        has_settings and has_logs
    )


def _matches(template: str) -> list[Path]:
    pattern = str(fill_template(glob.escape(template), "*"))
    ids = re.escape(str(Path(template))).replace(re.escape("{rollout_id}"), r"(eval_)?\d+")
    return [Path(path) for path in sorted(glob.glob(pattern)) if re.fullmatch(ids, path)]  # noqa: PTH207


def _holds(test: Callable[[Path], bool], path: Path) -> bool:
    try:
        return path.is_file() and test(path)
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError):
        return False


def _head(path: Path, size: int = _HEAD_BYTES) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _has_steps(path: Path) -> bool:
    """A kill may have cut the first line short."""
    start = b'{"step":'
    return start.startswith(_head(path, len(start)))


def _is_status(path: Path) -> bool:
    return {"version", "state", "step", "steps", "message"} <= set(json.loads(_head(path)))


def _is_resolved_config(path: Path) -> bool:
    root = yaml.compose(_head(path), yaml.SafeLoader)
    keys = {key.value for key, _ in root.value} if isinstance(root, yaml.MappingNode) else set()
    return keys >= _ALWAYS_STORED


def _is_recording(path: Path) -> bool:
    if path.suffix == ".pt":
        return b"rollout_id" in _head(path, 1024)  # The pickle is first in torch's archive.
    import pyarrow.parquet as pq

    return b"megatron_rl" in (pq.read_metadata(path).metadata or {})
