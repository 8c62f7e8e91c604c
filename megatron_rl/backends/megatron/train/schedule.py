"""Takes micro-batches through Megatron's pipeline schedules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_rl.backends.megatron.flops import pairs_per_token
from megatron_rl.backends.megatron.model.context_parallel import ContextShard
from megatron_rl.backends.megatron.model.layers import Scoring
from megatron_rl.backends.megatron.model.routing import Routing
from megatron_rl.backends.megatron.model.topology import Topology, chunks_of
from megatron_rl.batch.packing import LENGTH_MULTIPLE, MicroBatchPlan, Packing, empty_micro_batch
from megatron_rl.config import BatchConfig
from megatron_rl.models.architecture import Architecture
from megatron_rl.record import ROUTES

# From a micro-batch's place and the model's outputs to its loss, and to what is reported.
Finish = Callable[[int, dict[str, Tensor]], tuple[Tensor, Any]]


@dataclass
class ScheduleResult:
    reports: list[Any] = field(default_factory=list)  # One a micro-batch, on the last stage.
    routings: list[Routing] = field(default_factory=list)


def packing_for(
    architecture: Architecture, topology: Topology, batch: BatchConfig, *, with_routes: bool
) -> Packing:
    return Packing(
        max_samples=batch.micro_batch_size,
        max_tokens=batch.max_tokens_per_gpu,
        length_multiple=LENGTH_MULTIPLE * topology.tp.size * topology.cp.size,
        pipeline_depth=topology.pp.size,
        context_ranks=topology.cp.size,
        input_columns=(ROUTES,) if with_routes else (),
        pairs_per_token=pairs_per_token(architecture),
        takes_pixels=topology.is_first_stage,
    )


# Megatron's small fusions would compile anew for each length, and pick their kernels by timing.
@torch.compiler.set_stance("force_eager")
def run_schedule(
    chunks: Sequence[torch.nn.Module],
    plans: Sequence[MicroBatchPlan],
    finish: Finish,
    topology: Topology,
    packing: Packing,
    *,
    replays_routes: bool,
) -> ScheduleResult:
    """Collective. It runs backward too, where gradients are enabled."""
    padded = _padded(plans, topology, packing, is_interleaved=len(chunks) > 1)
    cp, result = topology.cp, ScheduleResult()
    if tower := chunks_of(chunks)[0].tower:
        tower.start_pass()

    def forward_step(places: Iterator[int], model: torch.nn.Module) -> tuple[Any, Any]:
        place = next(places)
        batch, routing = padded[place].build(), None
        shard = ContextShard(batch, cp) if cp.size > 1 else None
        if replays_routes and (routes := (shard or batch).inputs.get(ROUTES)) is not None:
            # Experts come with sequence parallelism, so a TP rank routes its own tokens.
            routing = Routing(routes.chunk(topology.tp.size)[topology.tp.rank])
            result.routings.append(routing)
        scoring = shard.scoring if shard else Scoring.of(batch)

        def loss_of(scores: dict[str, Tensor]) -> tuple[Tensor, int, Any]:
            if place >= len(plans):
                return next(iter(scores.values())).sum(), 0, None
            loss, report = finish(place, shard.join(scores) if shard else scores)
            return loss, 0, report

        return model(shard or batch, scoring, routing), loss_of

    # A teacher's pipeline is never virtual, whatever the trained model's is.
    schedule = get_forward_backward_func(topology.pp.size, len(chunks) if len(chunks) > 1 else None)
    result.reports = schedule(
        forward_step_func=forward_step,
        data_iterator=[iter(range(len(padded))) for _ in chunks],
        model=list(chunks),
        num_microbatches=len(padded),
        seq_length=padded[0].length,  # For a virtual pipeline. Others are sent each shape.
        micro_batch_size=1,
        forward_only=not torch.is_grad_enabled(),
    )[: len(plans)]
    return result


@torch.no_grad()
def score_plans(
    chunks: Sequence[torch.nn.Module],
    plans: Sequence[MicroBatchPlan],
    topology: Topology,
    packing: Packing,
    outputs: Sequence[str],
    *,
    replays_routes: bool,
) -> dict[str, Tensor]:
    """Collective. Returns those outputs for the trained tokens, on the last stage."""

    def finish(place: int, scores: dict[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        return scores[outputs[0]].new_zeros(()), [scores[name] for name in outputs]

    done = run_schedule(chunks, plans, finish, topology, packing, replays_routes=replays_routes)
    return dict(zip(outputs, map(torch.cat, zip(*done.reports, strict=True)), strict=False))


def _padded(
    plans: Sequence[MicroBatchPlan], topology: Topology, packing: Packing, *, is_interleaved: bool
) -> list[MicroBatchPlan]:
    count = len(plans)
    if topology.ep.size > 1:  # Replicas serve each other's tokens, pass for pass.
        count = max(topology.dp.gather(count))
    if is_interleaved:
        count += -count % topology.pp.size
    padded = [*plans, *[empty_micro_batch(packing, topology.device)] * (count - len(plans))]
    longest = max(plan.length for plan in padded)
    return [plan.padded_to(longest) for plan in padded] if is_interleaved else padded
