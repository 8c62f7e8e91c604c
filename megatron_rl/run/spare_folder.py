"""Keeps the work of a long run that was given no folder for it."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from megatron_rl.checkpoint.store import Store
from megatron_rl.run.plan import Plan
from megatron_rl.run.saver import Saver
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.runtime.stopping import EarlyExit

_TRIAL_MINUTES = 10  # A shorter run is cheap to repeat, and should leave no files unasked.


def with_default_export(plan: Plan, clock: EarlyExit, world: Ranks) -> Plan | None:
    """Collective. For a run that has finished, and would otherwise have nothing to show."""
    config, saving = plan.config, plan.config.saving
    if saving.save or saving.exports or not (folder := _folder_if_long(clock, world)):
        return None
    saving = replace(saving, save_lora=folder) if plan.adapter else replace(saving, save_hf=folder)
    return replace(plan, config=replace(config, saving=saving))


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
