"""The checkpoints under one folder.

A checkpoint is written under a hidden name and renamed when whole, and is renamed again before
it is deleted. So whenever a run dies, every `iter_*` folder of ours is complete.
"""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.checkpoint.manifest import MANIFEST, RunState, read_content
from megatron_rl.errors import InputError
from megatron_rl.util.files import atomic_write, flush_to_disk, superseded_path
from megatron_rl.util.text import excerpt

TRACKER = "latest_checkpointed_iteration.txt"
TRAINER_META = "trainer_meta.json"
TRAIL_MARK = "audit_trail"  # An empty file. Retention leaves a checkpoint that has it alone.
# Empty files too. They mark the checkpoints that are kept only until there is a newer one.
TIMED_MARK = "timed"
RESCUED_MARK = "rescued"
_HIDDEN = re.compile(r"\.iter_\d{7,}\.(partial|deleted)")


@dataclass(frozen=True)
class Store:
    root: Path

    def folder(self, step: int) -> Path:
        return self.root / f"iter_{step:07}"

    @property
    def trail_template(self) -> str:
        """Where an audit trail keeps its recordings."""
        return str(self.root / "audit_rollouts" / "{rollout_id}.parquet")

    def steps(self) -> list[int]:
        """Returns the steps of our whole checkpoints, without links and others' folders."""
        return sorted(
            int(path.name[5:])
            for path in self.root.glob("iter_*")
            if re.fullmatch(r"iter_(\d{7}|[1-9]\d{7,})", path.name)
            and not path.is_symlink()
            and (path / MANIFEST).is_file()
        )

    def latest(self) -> Path | None:
        """As in Megatron-LM, the tracker file decides, and may say `release`."""
        newest = max(self.steps(), default=None)
        if not (self.root / TRACKER).exists():
            return None if newest is None else self.folder(newest)
        text = (self.root / TRACKER).read_text(errors="replace").strip()
        if text == "release":
            return self.root / text
        if not (text.isascii() and text.isdigit()):
            raise InputError(
                f"{self.root / TRACKER} holds {excerpt(repr(text), 40)}, not a step; delete it to "
                "resume from the newest checkpoint"
            )
        # Where nobody has edited the tracker, it may lag: a kill can come just before its update.
        return self.folder(
            max(int(text), newest or 0) if self._meta_step() == int(text) else int(text)
        )

    def _meta_step(self) -> int | None:
        try:
            return json.loads((self.root / TRAINER_META).read_bytes())["latest_iteration"]
        except (OSError, ValueError, KeyError, TypeError):
            return None

    @contextmanager
    def locked(self, note: Callable[[str], None]) -> Iterator[None]:
        """The system lets go of the lock when its process ends, however that happens."""
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / ".lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another run is using --save {self.root}; end it, or choose another folder"
                ) from None
            except OSError as error:
                note(
                    f"--save {self.root} cannot be locked ({error.strerror}), so nothing stops a "
                    "second run from using it"
                )
            yield

    def staging(self, step: int) -> Path:
        return self.root / f".{self.folder(step).name}.partial"

    def publish(self, state: RunState, note: Callable[[str], None]) -> None:
        staging, folder = self.staging(state.step), self.folder(state.step)
        for path in (*staging.rglob("*"), staging):
            flush_to_disk(path)
        if os.path.lexists(folder):
            note(f"{folder} was in the way, and is now {self._set_aside(folder)}")
        staging.rename(folder)
        flush_to_disk(self.root)
        self.point_at(state)

    def point_at(self, state: RunState) -> None:
        cursors = {
            "usual_buffer": {"current_index": state.prompts_drawn},
            "expert_buffer": {"current_index": state.experts_drawn},
        }
        meta = {"latest_iteration": state.step, "sample_strategy_state": cursors}
        for name, text in ((TRACKER, str(state.step)), (TRAINER_META, json.dumps(meta))):
            with atomic_write(self.root / name) as file:
                file.write(text.encode())

    def prune(self, keep: int | None, interval: int | None = None) -> None:
        """Keeps the latest `keep`, and the multiples of `interval`. With neither, it keeps all.

        Timed and rescued checkpoints do not count. A rescued one replaces only another such, since
        what ended the run may already be in it.
        """
        steps = self.steps()
        timed, rescued, trail = (
            {step for step in steps if (self.folder(step) / mark).exists()}
            for mark in (TIMED_MARK, RESCUED_MARK, TRAIL_MARK)
        )
        regular = [step for step in steps if step not in timed | rescued]
        old = regular[: -(keep or 1)] if keep or interval else []
        old = [step for step in old if not (interval and step % interval == 0)]
        old += timed - {max(set(steps) - rescued, default=0)}
        old += rescued - set(steps[-1:])
        for step in filter(self._is_all_ours, sorted(set(old) - trail)):
            self.folder(step).rename(self.root / f".{self.folder(step).name}.deleted")
        self.remove_leftovers()

    def _is_all_ours(self, step: int) -> bool:
        """Users put notes, results or a converted model into a checkpoint that they care about."""
        folder = self.folder(step)
        try:
            ours = {*read_content(folder)["files"], MANIFEST}
        except (OSError, ValueError, KeyError, TypeError):
            return False
        files = (path for path in folder.rglob("*") if not path.is_dir())
        return all(str(path.relative_to(folder)) in ours for path in files)

    def remove_leftovers(self) -> None:
        for path in self.root.iterdir():
            if _HIDDEN.fullmatch(path.name) and not path.is_symlink():
                shutil.rmtree(path)

    def set_aside_after(self, step: int) -> list[Path]:
        """Moves later checkpoints aside, since the resumed run will write those steps again."""
        return [self._set_aside(self.folder(later)) for later in self.steps() if later > step]

    def _set_aside(self, folder: Path) -> Path:
        return folder.rename(superseded_path(folder))


def find_checkpoint(path: Path, step: int | None = None) -> Path | None:
    """`path` is a run's folder or one checkpoint's."""
    if step is not None:
        if not Store(path).folder(step).is_dir():
            raise InputError(f"{path} has no step {step} (--ckpt-step), only {Store(path).steps()}")
        return Store(path).folder(step)
    is_checkpoint = (path / MANIFEST).exists() or (path / ".metadata").exists()
    return path if is_checkpoint else Store(path).latest()
