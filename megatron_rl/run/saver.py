"""Saves a run's checkpoints, in the foreground or behind the next step."""

import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_rl.backends.protocols import Trainer
from megatron_rl.checkpoint.manifest import (
    ADAPTER_FILES,
    CRITIC_FILES,
    MODEL_FILES,
    Manifest,
    RunState,
    describe_files,
)
from megatron_rl.checkpoint.resume import Checkpoint
from megatron_rl.checkpoint.stateful import PendingSave, Stateful
from megatron_rl.checkpoint.store import RESCUED_MARK, TRAIL_MARK, Store
from megatron_rl.config import SavingConfig
from megatron_rl.errors import RunError
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.codec import Codec
from megatron_rl.models.export import write_adapter, write_model_files
from megatron_rl.runtime.job import Job
from megatron_rl.util.text import excerpt

TRAINER, CRITIC = "trainer", "critic"  # The parts whose descriptions are in the manifest.
ROLLOUTS = "rollouts"


@dataclass(frozen=True)
class TrainerState:
    trainer: Trainer
    codec: Codec
    adapter: Adapter | None = None

    def prepare_save(self, state: RunState, folder: Path, job: Job, *, copy: bool) -> PendingSave:
        description = self.trainer.describe(job.role)
        tensors = self.trainer.adapter_tensors(job.role) if self.adapter else {}
        if self.adapter and job.role.rank == 0:
            write_adapter(folder / ADAPTER_FILES, self.adapter, tensors, self.codec)
        if job.role.rank == 0:
            write_model_files(folder / MODEL_FILES, self.codec, self.trainer.dtype)
        return PendingSave(self.trainer.prepare_save(folder, job.role, copy=copy), description)

    def load(self, checkpoint: Checkpoint, note: Callable[[str], None]) -> None:
        folder, description = checkpoint.folder, checkpoint.manifest.trainer
        self.trainer.load(folder, description, with_optimizer=checkpoint.with_optimizer)


@dataclass(frozen=True)
class CriticState:
    trainer: Trainer
    codec: Codec

    def prepare_save(self, state: RunState, folder: Path, job: Job, *, copy: bool) -> PendingSave:
        own, description = folder / CRITIC_FILES, self.trainer.describe(job.role)
        del description["layout"]  # It is the policy's.
        if job.role.rank == 0:
            own.mkdir()
            write_model_files(own / MODEL_FILES, self.codec, self.trainer.dtype)
        job.role.barrier()
        return PendingSave(self.trainer.prepare_save(own, job.role, copy=copy), description)

    def load(self, checkpoint: Checkpoint, note: Callable[[str], None]) -> None:
        if not (description := checkpoint.manifest.critic):
            note(f"{checkpoint.folder} has no critic, so a new one starts here")
            return
        folder = checkpoint.folder / CRITIC_FILES
        self.trainer.load(folder, description, with_optimizer=checkpoint.with_optimizer)


class SaveError(RunError):
    """Its message says what is left to resume from."""


@dataclass(eq=False)
class Saver:
    store: Store
    config: SavingConfig
    parts: Mapping[str, Stateful]
    job: Job  # With groups of its own, since a background save talks while the run does.
    identity: dict[str, Any]
    settings: dict[str, Any]
    note: Callable[[str], None] = print

    def __post_init__(self) -> None:
        self._ranks = self.job.everyone
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._pending: Future[None] | None = None

    def save(
        self,
        state: RunState,
        metrics: Mapping[str, float],
        mark: str | None = None,
        earlier: Mapping[str, Stateful] | None = None,
    ) -> None:
        """Collective. `earlier` stand in for the parts that have moved on since that state."""
        self.wait()
        parts = {**self.parts, **(earlier or {})}
        copy = self.config.async_save and mark != RESCUED_MARK
        pending = self._guarded(state.step, self._prepare, state, parts, mark, copy)
        manifest = Manifest(
            run_state=deepcopy(state),
            identity=self.identity,
            settings=self.settings,
            trainer=pending.get(TRAINER, PendingSave()).description,
            metrics=dict(metrics),
            files={},
            critic=pending.get(CRITIC, PendingSave()).description,
        )
        writes = [part.write for part in pending.values()]
        if copy:
            self._pending = self._thread.submit(
                self._guarded, state.step, self._commit, writes, manifest
            )
        else:
            self._guarded(state.step, self._commit, writes, manifest)

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _prepare(
        self, state: RunState, parts: Mapping[str, Stateful], mark: str | None, copy: bool
    ) -> dict[str, PendingSave]:
        staging = self.store.staging(state.step)
        if self._ranks.rank == 0:
            staging.mkdir()
            if mark := TRAIL_MARK if self.config.audit_trail else mark:
                (staging / mark).touch()
        self._ranks.barrier()
        if not staging.is_dir():
            raise RunError(f"--save {self.store.root} must be a folder that all nodes share")
        pending = {}
        for name, part in parts.items():
            pending[name] = part.prepare_save(state, staging, self.job, copy=copy)
            self.job.role.barrier()  # The first rank may have had a file to write.
        return pending

    def _commit(self, writes: list[Callable[[], None]], manifest: Manifest) -> None:
        for write in writes:
            write()
        self._ranks.barrier()  # Each role has written its part.
        staging = self.store.staging(manifest.run_state.step)
        files = describe_files(staging, self._ranks)
        if self._ranks.rank == 0:
            replace(manifest, files=files).write(staging)
            self.store.publish(manifest.run_state, self.note)
            self.store.prune(self.config.max_checkpoints_to_keep, self.config.save_retain_interval)
        self._ranks.barrier()

    def _guarded(self, step: int, action: Callable[..., Any], *arguments: Any) -> Any:
        """Gives back the space that a failed save took, and says what is left to resume from."""
        try:
            return action(*arguments)
        except Exception as error:
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            if self.job.watch:  # A rank that still writes will fail too, as its folder goes.
                cause = self.job.watch.first_cause(f"save_{step}", excerpt(cause, 300))
            shutil.rmtree(self.store.staging(step), ignore_errors=True)
            latest = self.store.latest()
            left = f"{latest} is still sound" if latest else "there is no earlier checkpoint"
            raise SaveError(f"cannot save step {step} ({excerpt(cause, 300)}); {left}") from error
