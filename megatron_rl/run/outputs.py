"""Makes a run's output folders ready. The first rank alone does this."""

from pathlib import Path

from megatron_rl.checkpoint.resume import Checkpoint
from megatron_rl.checkpoint.store import Store
from megatron_rl.models.export import remove_unfinished_export
from megatron_rl.run.plan import Plan
from megatron_rl.util.files import fill_template, remove_partial_files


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
