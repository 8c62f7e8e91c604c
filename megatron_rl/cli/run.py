"""A training run from start to end: what comes before the loop, and after it."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path

import torch

from megatron_rl.backends.base import Trainer
from megatron_rl.cli.assembly import assemble
from megatron_rl.cli.flags import to_yaml
from megatron_rl.cli.plan import Plan, make_plan
from megatron_rl.config import Config
from megatron_rl.files import atomic_write
from megatron_rl.hub.export import write_export
from megatron_rl.metrics.console import Console
from megatron_rl.metrics.sinks import METRICS_FILE, JsonlSink, Sink, TensorBoardSink
from megatron_rl.ops.native import cpu_kernels
from megatron_rl.runtime.device import claim_device, describe
from megatron_rl.runtime.job import joined, world_size
from megatron_rl.runtime.ranks import Ranks


def train(config: Config, notes: Sequence[str]) -> None:
    device = claim_device()
    plan = make_plan(config, world_size())
    config = plan.config
    timeout = timedelta(minutes=config.layout.distributed_timeout_minutes)
    with joined(device, timeout) as world, ExitStack() as cleanup:
        console = cleanup.enter_context(closing(Console(plan.steps, enabled=world.rank == 0)))
        console.show_facts([*_describe(plan, world, device), *(("note", note) for note in notes)])

        loop = assemble(plan, world, lambda note: console.show_facts([("note", note)]))
        world.barrier()  # Every rank has looked at the output folders before any writes there.
        sinks = _open_sinks(config) if world.rank == 0 else []
        loop.sinks = [console, *(cleanup.enter_context(closing(sink)) for sink in sinks)]
        loop.run()

        _export(plan, loop.trainer, world)
        if loop.evaluator:
            console.show_results(loop.evaluator.first, loop.evaluator.latest)
        places = {"metrics": config.saving.save, "model": plan.export_folder}
        console.show_facts([(what, str(place)) for what, place in places.items() if place])


def _describe(plan: Plan, world: Ranks, device: torch.device) -> Iterator[tuple[str, str]]:
    model, layout = plan.config.model, plan.config.layout
    tp, pp = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    precision = "bf16" if model.bf16 else "fp32"
    yield "model", f"{plan.source.name} in {precision}, {model.transformer_impl} layers"
    yield "layout", f"TP {tp} x PP {pp} x DP {world.size // (tp * pp)} on {describe(device)}"
    yield from plan.describe()
    if device.type == "cpu" and cpu_kernels().problem:
        yield "note", f"generation is slower without the C++ kernels: {cpu_kernels().problem}"


def _open_sinks(config: Config) -> list[Sink]:
    sinks: list[Sink] = []
    save, tensorboard = config.saving.save, config.saving.tensorboard_dir
    if save:
        with atomic_write(Path(save, "config.yaml")) as file:
            file.write(to_yaml(config).encode())
        sinks.append(JsonlSink(Path(save, METRICS_FILE)))
        tensorboard = tensorboard or str(Path(save, "tensorboard"))
    if tensorboard:
        sinks.append(TensorBoardSink(Path(tensorboard)))
    return sinks


def _export(plan: Plan, trainer: Trainer | None, world: Ranks) -> None:
    if plan.export_folder is None or trainer is None:
        return
    if world.rank == 0:
        write_export(plan.export_folder, trainer.hf_tensors(), plan.codec)
    else:
        deque(trainer.hf_tensors(), maxlen=0)
