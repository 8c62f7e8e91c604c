"""A training run from start to end: what comes before the loop, and after it."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from pathlib import Path

from megatron_rl.backends.protocols import Trainer
from megatron_rl.checkpoint.resume import Checkpoint, checkpoint_to_resume
from megatron_rl.checkpoint.store import TRAIL_MARK, Store
from megatron_rl.config import Config, OptimizerSettings
from megatron_rl.config.flags import to_settings, to_yaml
from megatron_rl.errors import InputError
from megatron_rl.metrics.sinks import METRICS_FILE, JsonlSink, Sink, TensorBoardSink, WandbSink
from megatron_rl.models.export import check_export_folder, remove_unfinished_export, write_export
from megatron_rl.run.assembly import assemble
from megatron_rl.run.console import Console
from megatron_rl.run.facts import describe_end, describe_resume, describe_start
from megatron_rl.run.identity import run_identity
from megatron_rl.run.loop import Loop
from megatron_rl.run.plan import Plan, make_plan
from megatron_rl.run.saver import Saver
from megatron_rl.runtime.device import claim_device
from megatron_rl.runtime.job import joined, world_size
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.runtime.stopping import EarlyExit
from megatron_rl.util.files import atomic_write, fill_template, remove_partial_files


def train(config: Config, notes: Sequence[str], early_exit: EarlyExit) -> None:
    device = claim_device()
    store = Store(Path(config.saving.save)) if config.saving.save else None
    timeout = timedelta(minutes=config.layout.distributed_timeout_minutes)
    rollout_ranks = config.placement.rollout_num_gpus or 0
    with joined(device, timeout, rollout_ranks) as job, ExitStack() as cleanup:
        plan = make_plan(config, world_size(), job)
        config, world = plan.config, job.everyone
        notes = list(notes)
        if store and world.rank == 0:
            cleanup.enter_context(store.locked(notes.append))
        world.barrier()
        identity = run_identity(plan)
        checkpoint = checkpoint_to_resume(config.saving, world)
        if checkpoint:
            _check_resume(checkpoint, config, plan.steps)
            checkpoint.check_identity(identity, notes.append)
        console = cleanup.enter_context(closing(Console(plan.steps, enabled=world.rank == 0)))
        console.show_facts(
            [*describe_start(plan, world.size, device), *(("note", note) for note in notes)]
        )

        loop = assemble(plan, job, console.note)
        loop.should_exit = partial(early_exit.is_due, ranks=world)
        if loop.trainer:
            identity["the initial weights"] = loop.trainer.weights_fingerprint()
            loop.export = partial(_export, plan, loop.trainer, world)
        if checkpoint:
            checkpoint.check_identity(identity, lambda _: None)  # The notes are out already.
            console.show_facts(describe_resume(checkpoint, config))
            _resume(loop, checkpoint, console.note)
        if store and not config.replay.debug_rollout_only:
            loop.saver = Saver(
                store,
                config.saving,
                loop.trainer,
                loop.source,
                plan.codec,
                job.apart(),
                identity=identity,
                settings=to_settings(config),
                note=console.note,
            )
            if world.size == 1:  # With more, a failure ends the process without cleaning up.
                cleanup.callback(loop.saver.wait)

        world.barrier()  # Every rank has looked at the output folders before any writes there.
        logged = None
        if world.rank == 0:
            _remove_partial_writes(plan, store)
            moved = _take_over(store, checkpoint) if store else []
            console.show_facts(("note", f"a later checkpoint is now {path}") for path in moved)
            sinks, logged = _open_sinks(config, checkpoint)
            loop.sinks = [*(cleanup.enter_context(closing(sink)) for sink in sinks), console]
        if checkpoint and (world.broadcast(logged, 0) or 0) < checkpoint.manifest.run_state.step:
            loop.unlogged = checkpoint.manifest.metrics
        if store and loop.saver and config.saving.audit_trail:
            _start_trail(store, loop.saver, loop, checkpoint, world)
        loop.run()

        if loop.evaluator:
            console.show_results(loop.evaluator.first, loop.evaluator.latest)
        console.close()
        console.show_facts(describe_end(plan, loop, early_exit))


def _check_resume(checkpoint: Checkpoint, config: Config, steps: int) -> None:
    if config.replay.debug_rollout_only:
        raise InputError(
            f"--debug-rollout-only resumes nothing; to sample from {checkpoint.folder}, pass it "
            "as --pretrained-checkpoint, with another --save"
        )
    if checkpoint.manifest.run_state.step > steps:
        raise InputError(
            f"{checkpoint.folder} is past this run's {steps} steps, which count from its "
            "beginning; lengthen the run, or choose an earlier --ckpt-step"
        )
    save = Path(config.saving.save or "").resolve()
    is_in_place = checkpoint.folder.parent.resolve() == save
    if config.saving.audit_trail and is_in_place and not checkpoint.with_optimizer:
        raise InputError(
            "--no-load-optim would break the --audit-trail in its folder; pass that folder as "
            "--load, with a new --save"
        )
    then = checkpoint.manifest.settings
    stored = OptimizerSettings(optimizer=then["optimizer"], sgd_momentum=then["sgd-momentum"])
    if stored.moments != config.optimizer.moments and checkpoint.with_optimizer:
        raise InputError(
            f"the optimizer in {checkpoint.folder} keeps {list(stored.moments)}, and this one "
            f"{list(config.optimizer.moments)}; pass --no-load-optim to start it afresh"
        )


def _resume(loop: Loop, checkpoint: Checkpoint, note: Callable[[str], None]) -> None:
    folder, manifest = checkpoint.folder, checkpoint.manifest
    if loop.trainer:
        loop.trainer.load(folder, manifest.trainer, with_optimizer=checkpoint.with_optimizer)
    loop.state = manifest.run_state
    loop.source.load(loop.state, folder, note)


def _start_trail(
    store: Store, saver: Saver, loop: Loop, checkpoint: Checkpoint | None, world: Ranks
) -> None:
    """The first step is audited against the state that it starts from."""
    folder = store.folder(loop.state.step)
    if not world.broadcast(loop.state.step in store.steps(), 0):
        saver.save(loop.state, checkpoint.manifest.metrics if checkpoint else {})
    elif world.rank == 0:
        (folder / TRAIL_MARK).touch()


def _remove_partial_writes(plan: Plan, store: Store | None) -> None:
    """Only of this run's own files, since another run may be writing beside them."""
    templates = [plan.config.replay.save_debug_rollout_data]
    templates += [str(store.root / "{rollout_id}"), store.trail_template] if store else []
    for template in filter(None, templates):
        remove_partial_files(template)
    if export := plan.config.saving.save_hf:
        for step in range(plan.steps) if "{rollout_id}" in export else [0]:
            remove_unfinished_export(fill_template(export, step))


def _take_over(store: Store, checkpoint: Checkpoint | None) -> list[Path]:
    """Tidies up after the last run there. Returns the checkpoints that it had to move."""
    store.remove_leftovers()
    if checkpoint is None or checkpoint.folder.parent.resolve() != store.root.resolve():
        return []
    moved = store.set_aside_after(checkpoint.manifest.run_state.step)
    store.point_at(checkpoint.manifest.run_state)
    return moved


def _open_sinks(config: Config, checkpoint: Checkpoint | None) -> tuple[list[Sink], int]:
    """Also returns the last step that they have. metrics.jsonl, the record of that, goes last."""
    sinks: list[Sink] = []
    # A run that resumes from its initial state logs step 0 anew.
    step = (checkpoint.manifest.run_state.step or -1) if checkpoint else -1
    logged = step
    save, tensorboard = config.saving.save, config.saving.tensorboard_dir
    if save:
        with atomic_write(Path(save, "config.yaml")) as file:
            file.write(to_yaml(config).encode())
        jsonl = JsonlSink(Path(save, METRICS_FILE))
        logged = jsonl.rewind_to(step)
        sinks.append(jsonl)
        tensorboard = tensorboard or str(Path(save, "tensorboard"))
    if tensorboard:
        sinks.insert(0, TensorBoardSink(Path(tensorboard), first_step=logged + 1))
    if project := config.saving.wandb_project:
        folder = Path(save) if save else None
        sinks.insert(
            0, WandbSink(project, config.saving.wandb_exp_name, folder, to_settings(config))
        )
    return sinks, logged


def _export(plan: Plan, trainer: Trainer, world: Ranks, step: int) -> None:
    if world.rank == 0:
        folder = fill_template(plan.config.saving.save_hf or "", step - 1)
        check_export_folder(folder, "--save-hf")
        write_export(folder, trainer.hf_tensors(), plan.codec)
    else:
        deque(trainer.hf_tensors(), maxlen=0)
