"""A training run from start to end: what comes before the loop, and after it."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch

from megatron_rl.backends.base import Trainer
from megatron_rl.checkpoint.resume import Checkpoint, checkpoint_to_resume
from megatron_rl.checkpoint.saver import Saver
from megatron_rl.checkpoint.store import Store
from megatron_rl.cli.assembly import assemble
from megatron_rl.cli.flags import to_settings, to_yaml
from megatron_rl.cli.identity import run_identity
from megatron_rl.cli.plan import Plan, make_plan
from megatron_rl.config import Config, OptimizerSettings
from megatron_rl.errors import InputError
from megatron_rl.files import atomic_write, fill_template
from megatron_rl.hub.export import check_export_folder, write_export
from megatron_rl.loop import Loop
from megatron_rl.metrics.console import Console
from megatron_rl.metrics.sinks import METRICS_FILE, JsonlSink, Sink, TensorBoardSink, WandbSink
from megatron_rl.ops.native import cpu_kernels
from megatron_rl.runtime.device import claim_device, describe
from megatron_rl.runtime.job import joined, separate_group, world_size
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.runtime.stopping import EarlyExit
from megatron_rl.text import excerpt


def train(config: Config, notes: Sequence[str], early_exit: EarlyExit) -> None:
    device = claim_device()
    plan = make_plan(config, world_size())
    config = plan.config
    store = Store(Path(config.saving.save)) if config.saving.save else None
    timeout = timedelta(minutes=config.layout.distributed_timeout_minutes)
    with joined(device, timeout) as world, ExitStack() as cleanup:
        if store and world.rank == 0:
            cleanup.enter_context(store.locked())
        world.barrier()
        identity = run_identity(plan)
        checkpoint = checkpoint_to_resume(config.saving, world)
        if checkpoint:
            _check_resume(checkpoint, config, plan.steps)
            checkpoint.check_identity(identity)
        console = cleanup.enter_context(closing(Console(plan.steps, enabled=world.rank == 0)))
        console.show_facts([*_describe(plan, world, device), *(("note", note) for note in notes)])

        loop = assemble(plan, world, console.note)
        loop.should_exit = partial(early_exit.is_due, ranks=world)
        if loop.trainer:
            weights = {"the initial weights": loop.trainer.weights_fingerprint()}
            if checkpoint:
                checkpoint.check_identity(weights)
                loop.trainer.load(
                    checkpoint.folder,
                    checkpoint.manifest.trainer,
                    with_optimizer=checkpoint.with_optimizer,
                )
                loop.state = checkpoint.manifest.run_state
                console.show_facts(_describe_resume(checkpoint, config))
            if store:
                loop.saver = Saver(
                    store,
                    config.saving,
                    loop.trainer,
                    plan.codec,
                    separate_group(timeout),
                    identity=identity | weights,
                    settings=to_settings(config),
                    note=console.note,
                )
                if world.size == 1:  # With more, a failure ends the process without cleaning up.
                    cleanup.callback(loop.saver.wait)
            loop.export = partial(_export, plan, loop.trainer, world)

        world.barrier()  # Every rank has looked at the output folders before any writes there.
        if world.rank == 0:
            moved = _take_over(store, checkpoint) if store else []
            console.show_facts(("note", f"a later checkpoint is now {path}") for path in moved)
            sinks = _open_sinks(config, checkpoint)
            loop.sinks = [*(cleanup.enter_context(closing(sink)) for sink in sinks), console]
        loop.run()

        if loop.evaluator:
            console.show_results(loop.evaluator.first, loop.evaluator.latest)
        console.close()
        console.show_facts(_describe_end(plan, loop, early_exit))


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
    then = checkpoint.manifest.settings
    stored = OptimizerSettings(optimizer=then["optimizer"], sgd_momentum=then["sgd-momentum"])
    if stored.moments != config.optimizer.moments and checkpoint.with_optimizer:
        raise InputError(
            f"the optimizer in {checkpoint.folder} keeps {list(stored.moments)}, and this one "
            f"{list(config.optimizer.moments)}; pass --no-load-optim to start it afresh"
        )


def _take_over(store: Store, checkpoint: Checkpoint | None) -> list[Path]:
    """Tidies up after the last run there. Returns the checkpoints that it had to move."""
    store.remove_leftovers()
    if checkpoint is None or checkpoint.folder.parent.resolve() != store.root.resolve():
        return []
    moved = store.set_aside_after(checkpoint.manifest.run_state.step)
    store.point_at(checkpoint.manifest.run_state)
    return moved


def _open_sinks(config: Config, checkpoint: Checkpoint | None) -> list[Sink]:
    """TensorBoard comes first, as metrics.jsonl is the record of what both have."""
    sinks: list[Sink] = []
    step = checkpoint.manifest.run_state.step if checkpoint else -1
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
    if checkpoint and logged < step:
        for sink in sinks:
            sink.write(step, checkpoint.manifest.metrics)
    return sinks


def _export(plan: Plan, trainer: Trainer, world: Ranks, step: int) -> None:
    """At the end of the run; and where the path has a place for the step, at every save."""
    template = plan.config.saving.save_hf
    if not template or (step < plan.steps and "{rollout_id}" not in template):
        return
    if world.rank == 0:
        folder = fill_template(template, step - 1)
        check_export_folder(folder, "--save-hf")
        write_export(folder, trainer.hf_tensors(), plan.codec)
    else:
        deque(trainer.hf_tensors(), maxlen=0)


def _describe(plan: Plan, world: Ranks, device: torch.device) -> Iterator[tuple[str, str]]:
    model, layout = plan.config.model, plan.config.layout
    tp, pp = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    precision = "bf16" if model.bf16 else "fp32"
    yield (
        "model",
        f"{plan.source.name} in {precision}, {model.transformer_impl or 'transformers'} layers",
    )
    if model.pretrained_checkpoint:
        yield "weights", model.pretrained_checkpoint
    yield "layout", f"TP {tp} x PP {pp} x DP {world.size // (tp * pp)} on {describe(device)}"
    yield from plan.describe()
    if device.type == "cpu" and cpu_kernels().problem:
        yield "note", f"generation is slower without the C++ kernels: {cpu_kernels().problem}"


def _describe_resume(checkpoint: Checkpoint, config: Config) -> Iterator[tuple[str, str]]:
    afresh = "" if checkpoint.with_optimizer else ", with a new optimizer and schedule"
    yield (
        "resume",
        f"after step {checkpoint.manifest.run_state.step}, from {checkpoint.folder}{afresh}",
    )
    saving, step = config.saving, checkpoint.manifest.run_state.step
    if (saving.no_load_optim and not afresh) or saving.ckpt_step not in (None, step):
        yield "note", "--ckpt-step and --no-load-optim were applied at an earlier start of this run"
    then, now = checkpoint.manifest.settings, to_settings(config)
    changes = [
        f"--{name} {excerpt(then.get(name), 40)} to {excerpt(now.get(name), 40)}"
        for name in then | now
        if then.get(name) != now.get(name)
    ]
    if changes:
        yield "changed", "; ".join(changes)


def _describe_end(plan: Plan, loop: Loop, early_exit: EarlyExit) -> Iterator[tuple[str, str]]:
    saving, step = plan.config.saving, loop.state.step
    if step < plan.steps:
        yield "stopped", f"after step {step}, for {early_exit.reason}; run it again to go on"
    if saving.save:
        yield "run", saving.save
    if saving.save_hf and step >= plan.steps:
        yield "model", str(fill_template(saving.save_hf, step - 1))
