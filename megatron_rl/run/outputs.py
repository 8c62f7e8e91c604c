"""A run's output folders: tidying them, exporting to them, and choosing one if none is given."""

import tempfile
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_rl.backends.protocols import Trainer
from megatron_rl.checkpoint.resume import Checkpoint
from megatron_rl.checkpoint.store import Store
from megatron_rl.metrics.performance import in_phase
from megatron_rl.models.export import (
    check_export_folder,
    remove_unfinished_export,
    write_adapter,
    write_export,
    write_folder,
)
from megatron_rl.models.stored.precision import Precision
from megatron_rl.planning.plan import Plan
from megatron_rl.run.saver import Saver
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.runtime.signals import EarlyExit
from megatron_rl.util.files import fill_template, remove_partial_files

_TRIAL_MINUTES = 10  # A shorter run is cheap to repeat, and should leave no files unasked.


def take_over_outputs(plan: Plan, store: Store | None, checkpoint: Checkpoint | None) -> list[Path]:
    """Tidies up after the last run there. Returns the checkpoints that it had to move."""
    _remove_partial_writes(plan, store)
    if store is None:
        return []
    store.remove_leftovers()
    if checkpoint is None or checkpoint.folder.parent.resolve() != store.root.resolve():
        return []
    moved = store.set_aside_after(checkpoint.manifest.run_state.step)
    store.point_at(checkpoint.manifest.run_state)
    return moved


def _remove_partial_writes(plan: Plan, store: Store | None) -> None:
    """Only of this run's own files, since another run may be writing beside them."""
    templates = [plan.config.replay.save_debug_rollout_data]
    templates += [str(store.root / "{rollout_id}"), store.trail_template] if store else []
    for template in filter(None, templates):
        remove_partial_files(template)
    for export in plan.config.saving.exports.values():
        for step in range(plan.steps) if "{rollout_id}" in export else [0]:
            remove_unfinished_export(fill_template(export, step))


@dataclass(frozen=True)
class Exporter:
    plan: Plan
    weights: Trainer | None  # A rank that only generates has none.
    world: Ranks
    note: Callable[[str], None] = print

    def __call__(self, step: int) -> None:
        """Collective over the training ranks."""
        due = self.plan.config.saving.exports_at(step, self.plan.steps)
        for flag, folder in due.items() if self.weights else ():
            with in_phase("export"):
                self._export(flag, folder)

    def _export(self, flag: str, folder: Path) -> None:
        assert self.weights
        moved, adapter, codec = None, self.plan.adapter, self.plan.codec
        if is_writer := self.world.rank == 0:
            check_export_folder(folder, flag)
        if flag == "--save-lora":
            assert adapter
            tensors = self.weights.adapter_tensors()
            if is_writer:
                moved = write_folder(folder, lambda at: write_adapter(at, adapter, tensors, codec))
        else:
            weights = self.weights.hf_tensors(
                Precision(self.plan.config.saving.save_hf_dtype, self.note)
            )
            if is_writer:
                moved = write_export(folder, weights, codec, adapter)
            else:
                deque(weights, maxlen=0)
        if moved:
            self.note(f"the export that was in {folder} is now in {moved}")


def with_default_export(plan: Plan, clock: EarlyExit, world: Ranks) -> Plan | None:
    """Collective. For a run that has finished, and would otherwise have nothing to show."""
    config, saving = plan.config, plan.config.saving
    if saving.save or saving.exports or not (folder := _folder_if_long(clock, world)):
        return None
    changed = config.changed(save_lora=folder) if plan.adapter else config.changed(save_hf=folder)
    return replace(plan, config=changed)


def spare_saver(
    make: Callable[[Store], Saver], clock: EarlyExit, ranks: Ranks, note: Callable[[str], None]
) -> Saver | None:
    """Collective. For a run without --save that a signal or a failure is ending."""
    if not (folder := _folder_if_long(clock, ranks)):
        return None
    note(f"saving the finished steps; to go on from them, add --save {folder}")
    return make(Store(Path(folder)))


def _folder_if_long(clock: EarlyExit, ranks: Ranks) -> str | None:
    is_long = ranks.rank == 0 and clock.minutes >= _TRIAL_MINUTES
    return ranks.broadcast(_new_folder() if is_long else None, 0)


def _new_folder() -> str:
    prefix = time.strftime("%Y%m%d-%H%M%S-")
    try:
        Path("runs").mkdir(exist_ok=True)
        return tempfile.mkdtemp(prefix=prefix, dir="runs")
    except OSError:
        return tempfile.mkdtemp(prefix=prefix)
