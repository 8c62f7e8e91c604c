"""Updates through Megatron's pipeline schedules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor
from torch.nn.utils import get_total_norm

from megatron_rl.algorithms.columns import OLD, LossOutput, LossReport, detached
from megatron_rl.backends.frozen import FrozenModel
from megatron_rl.backends.megatron.adapter_places import AdapterPlaces
from megatron_rl.backends.megatron.flops import forward_flops
from megatron_rl.backends.megatron.model.adapters import trained_parameters
from megatron_rl.backends.megatron.model.topology import (
    Model,
    Topology,
    chunks_of,
    gather_updated_weights,
)
from megatron_rl.backends.megatron.state import sharded_state as state
from megatron_rl.backends.megatron.state.checkpoint_io import prepare_write, read_into
from megatron_rl.backends.megatron.train.optimizer import (
    build_optimizer,
    build_schedule,
    wrap_in_ddp,
)
from megatron_rl.backends.megatron.train.schedule import (
    ScheduleResult,
    packing_for,
    run_schedule,
    score_plans,
)
from megatron_rl.backends.megatron.weights.blocks import gather_adapter
from megatron_rl.backends.megatron.weights.loading import gather_hf_tensors, weights_fingerprint
from megatron_rl.backends.protocols import TokenScorer, UpdateResult, Work
from megatron_rl.batch.packing import MicroBatchPlan
from megatron_rl.config import RunSpec
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.stored.form import StoredForm
from megatron_rl.models.stored.precision import DEFAULT_PRECISION, Precision
from megatron_rl.runtime.ranks import Ranks


class MegatronTrainer:
    def __init__(
        self,
        model: Model,
        frozen: Mapping[str, FrozenModel],
        ranks: Ranks,
        spec: RunSpec,
        steps: int,
        form: StoredForm | None,
        adapter: Adapter | None,
    ) -> None:
        """Collective over `ranks`, which are all that train, over gloo. The first has `form`."""
        self.model, self._ranks, self._form, self._adapter = model, ranks, form, adapter
        self.topology = topology = Topology.of(model)
        self.device = topology.device
        chunks, settings = chunks_of(model), spec.policy
        self.architecture, self.dtype = chunks[0].architecture, chunks[0].config.params_dtype
        self.replicas = topology.dp
        self.packing = packing_for(
            self.architecture, topology, settings.batch, with_routes=spec.replays_routes
        )
        self.wrapped = wrap_in_ddp(chunks, settings)
        self.optimizer = build_optimizer(self.wrapped, settings)
        self.schedule = build_schedule(self.optimizer, settings.optimizer, steps)
        self.scorers: dict[str, TokenScorer] = {
            **{name: partial(self._score, own) for name, own in frozen.items()},
            OLD: partial(self._score, FrozenModel(model), replays_routes=True),
        }
        self.before_change: Callable[[], None] = lambda: None
        self._kept_rng: dict[str, Tensor] = {}
        self._flops = 0  # Of this replica.
        self._keeps_rng = not self.architecture.has_value_head  # The policy's trainer has it.
        state.set_optimizer_step(self.optimizer, 0)

    def gradient_norm(self, work: Work) -> float:
        self._sum_gradients(work)
        self.optimizer.prepare_grads()
        return float(self.optimizer.get_grad_norm())

    def update(self, work: Work) -> UpdateResult:
        done = self._sum_gradients(work)
        lr = self.schedule.get_lr({})
        grad_norm = self.optimizer.step_if_finite(self.before_change)

        own = [routing.report() for routing in done.routings]
        if self.topology.tp.rank == self.topology.cp.rank == 0:  # The others have the same loss.
            own += map(LossReport.of, done.reports)
        return UpdateResult(LossReport.sum(self._ranks.gather(LossReport.sum(own))), grad_norm, lr)

    def take_flops(self) -> float:
        own, self._flops = self._flops, 0
        return sum(self.replicas.gather(own)) / self._ranks.size

    def end_step(self) -> None:
        self.schedule.step(1)
        gather_updated_weights(self.wrapped)

    @torch.no_grad()
    def has_finite_weights(self) -> bool:
        is_finite = bool(get_total_norm(trained_parameters(self.model).values()).isfinite())
        return all(self._ranks.gather(is_finite))

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """Frees the device of the gradients, the masters and the moments."""
        self.optimizer.zero_grad()
        for ddp in self.wrapped:
            ddp.offload_grad_buffers()
        # The hybrid optimizer's state is on the host already, and a move would cut its views.
        is_on_device = not self.optimizer.config.optimizer_cpu_offload
        if is_on_device:
            self.optimizer.offload_to_cpu()
        yield
        if is_on_device:
            self.optimizer.restore_from_cpu()
        for ddp in self.wrapped:
            ddp.restore_grad_buffers()

    def hf_tensors(self, precision: Precision = DEFAULT_PRECISION) -> Iterator[tuple[str, Tensor]]:
        read = partial(gather_hf_tensors, self.model, self.architecture, host=self._ranks)
        if self._adapter:
            pairs = gather_adapter(self.model, self._ranks)
            places = AdapterPlaces(self._adapter, self.architecture)
            plain, dtype = places.merged(read, pairs, self.dtype, precision)
        else:
            plain, dtype = read(), precision.choose(self.dtype)
        return self._form.export(plain, dtype) if self._form else iter(plain)

    def adapter_tensors(self, ranks: Ranks | None = None) -> dict[str, Tensor]:
        assert self._adapter
        pairs = gather_adapter(self.model, ranks or self._ranks)
        return self._adapter.in_peft_form(pairs) if pairs else {}

    def weights_fingerprint(self) -> str:
        return weights_fingerprint(self.model)

    def describe(self, ranks: Ranks) -> dict[str, Any]:
        return {
            "optimizer": state.describe_optimizer(self.model, self.optimizer, ranks),
            "schedule": self.schedule.state_dict(),
            "layout": self._layout,
        }

    def keep_rng(self) -> None:
        self._kept_rng = state.rng_states()

    def prepare_save(self, folder: Path, ranks: Ranks, *, copy: bool) -> Callable[[], None]:
        pieces = self._saved_pieces()
        if self._keeps_rng:
            pieces += state.rng_pieces(self._kept_rng or state.rng_states(), ranks.rank, ranks.size)
        # Megatron-LM wants this version, and would otherwise reorder QKV as it loads.
        write_pieces = prepare_write(pieces, {"checkpoint_version": 3.0}, folder, ranks, copy)

        def write() -> None:
            write_pieces()
            if self._form and not self._adapter:
                self._form.save(folder, self.dtype)

        return write

    @torch.no_grad()
    def load(self, folder: Path, description: Mapping[str, Any], *, with_optimizer: bool) -> None:
        pieces, rng = state.model_pieces(self.model), []
        if with_optimizer:
            pieces += state.optimizer_pieces(self.model, self.optimizer)
        # A rank's RNG means nothing in another layout.
        if self._keeps_rng and description["layout"] == self._layout:
            rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
            rng = state.rng_pieces(state.rng_states(), rank, size)
        read_into(pieces + rng, folder)
        if rng:
            state.set_rng_states(rng)
        if with_optimizer:
            state.set_optimizer_step(self.optimizer, description["optimizer"]["step"] or 0)
            self.schedule.step(description["schedule"]["num_steps"] - self.schedule.num_steps)
        else:
            self.optimizer.reload_model_params()
        state.refresh_fp32_copies(self.model, self.optimizer)

    def _saved_pieces(self) -> list[ShardedTensor]:
        return state.model_pieces(self.model) + state.optimizer_pieces(self.model, self.optimizer)

    @property
    def _layout(self) -> dict[str, Any]:
        sizes = {name: getattr(self.topology, name).size for name in ("tp", "pp", "dp", "cp", "ep")}
        return {"backend": "megatron", **sizes, "device": self.device.type}

    @torch.enable_grad()
    def _sum_gradients(self, work: Work) -> ScheduleResult:
        for ddp in self.wrapped:
            ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        plans = [plan for plan, _ in work]
        passes = 2 if self._adapter else 3  # Frozen weights need no gradient.
        self._flops += passes * sum(forward_flops(self.architecture, plan) for plan in plans)

        def finish(place: int, scores: dict[str, Tensor]) -> tuple[Tensor, LossOutput]:
            plan, loss = work[place]
            output = loss(scores | plan.columns(loss.columns))
            return output.loss, detached(output)

        return run_schedule(
            self.wrapped, plans, finish, self.topology, self.packing, replays_routes=True
        )

    def _score(
        self,
        scoring: FrozenModel,
        plans: Sequence[MicroBatchPlan],
        outputs: Sequence[str],
        *,
        replays_routes: bool = False,
    ) -> dict[str, Tensor]:
        chunks = chunks_of(scoring.model)
        self._flops += sum(forward_flops(chunks[0].architecture, plan) for plan in plans)
        with scoring.in_use():
            return score_plans(
                chunks, plans, self.topology, self.packing, outputs, replays_routes=replays_routes
            )
