"""Updates through Megatron's pipeline schedules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_rl.algorithms.packing import MicroBatch, Packing
from megatron_rl.backends.base import UpdateResult, Work, add_up
from megatron_rl.backends.megatron import sharded_state as state
from megatron_rl.backends.megatron.checkpoint_io import prepare_write, read_into
from megatron_rl.backends.megatron.hf_weights import gather_hf_tensors
from megatron_rl.backends.megatron.initial_weights import weights_fingerprint
from megatron_rl.backends.megatron.layers import Scoring
from megatron_rl.backends.megatron.model import PolicyModel
from megatron_rl.backends.megatron.optimizer import build_optimizer, build_schedule, wrap_in_ddp
from megatron_rl.backends.megatron.topology import Topology
from megatron_rl.config import Config
from megatron_rl.runtime.ranks import Ranks

_LENGTH_MULTIPLE = 16  # Fewer distinct shapes for the matrix kernels to tune or compile for.


class MegatronTrainer:
    def __init__(
        self,
        model: PolicyModel,
        reference: PolicyModel | None,
        topology: Topology,
        config: Config,
        steps: int,
    ) -> None:
        self.model = model
        self.topology = topology
        self.device = topology.device
        self.dtype = model.config.params_dtype
        self.replicas = topology.dp
        self.packing = Packing(
            max_samples=config.batch.micro_batch_size,
            max_tokens=config.batch.max_tokens_per_gpu,
            length_multiple=_LENGTH_MULTIPLE * topology.tp.size,
            pipeline_depth=topology.pp.size,
        )
        self.ddp = wrap_in_ddp(model, config)
        self.optimizer = build_optimizer(self.ddp, config)
        self.schedule = build_schedule(self.optimizer, config.optimizer, steps)
        self._reference = reference
        state.set_optimizer_step(model, self.optimizer, 0)

    def log_probs(self, batches: Sequence[MicroBatch]) -> Sequence[Tensor | None]:
        return self._score(self.model, batches)

    def reference_log_probs(self, batches: Sequence[MicroBatch]) -> Sequence[Tensor | None]:
        if self._reference is None:
            raise RuntimeError("this trainer was built without a reference model")
        return self._score(self._reference, batches)

    def gradient_norm(self, work: Work) -> float:
        self._sum_gradients(work)
        self.optimizer.prepare_grads()
        return float(self.optimizer.get_grad_norm())

    def update(self, work: Work) -> UpdateResult:
        reports = self._sum_gradients(work)
        lr = self.schedule.get_lr({})
        _, grad_norm, _ = self.optimizer.step()

        own = [{name: float(value) for name, value in report.items()} for report in reports]
        sums = add_up(self.replicas.concatenate(self.topology.pp.concatenate(own)))
        return UpdateResult(sums, float(grad_norm), lr)

    def end_step(self) -> None:
        self.schedule.step(1)
        if self.ddp.ddp_config.overlap_param_gather:
            # The gather would wait for the next training pass, but the generator is next.
            self.ddp.start_param_sync(force_sync=True)

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """Frees the device of the gradients, the masters and the moments."""
        self.optimizer.zero_grad()
        self.ddp.offload_grad_buffers()
        self.optimizer.offload_to_cpu()
        yield
        self.optimizer.restore_from_cpu()
        self.ddp.restore_grad_buffers()

    def hf_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return gather_hf_tensors(self.model, self.model.architecture, self.topology)

    def weights_fingerprint(self) -> str:
        return weights_fingerprint(self.model, self.topology)

    def describe(self) -> dict[str, Any]:
        optimizer, topology = state.describe_optimizer(self.optimizer), self.topology
        own = state.keys_by_group(self.model, self.optimizer)
        members = set(topology.dp.concatenate(topology.replica.concatenate(own)))
        for number, group in enumerate(optimizer["groups"]):
            group["keys"] = sorted(key for place, key in members if place == number)
        return {
            "optimizer": optimizer,
            "schedule": self.schedule.state_dict(),
            "layout": self._layout,
        }

    def prepare_save(self, folder: Path, ranks: Ranks, *, copy: bool) -> Callable[[], None]:
        pieces = state.model_pieces(self.model) + state.optimizer_pieces(self.model, self.optimizer)
        pieces += state.rng_pieces(ranks.rank, ranks.size)
        # Megatron-LM wants this version, and would otherwise reorder QKV as it loads.
        return prepare_write(pieces, {"checkpoint_version": 3.0}, folder, ranks, copy)

    @torch.no_grad()
    def load(self, folder: Path, description: Mapping[str, Any], *, with_optimizer: bool) -> None:
        pieces, rng = state.model_pieces(self.model), []
        if with_optimizer:
            pieces += state.optimizer_pieces(self.model, self.optimizer)
        if description["layout"] == self._layout:  # A rank's RNG means nothing in another layout.
            rng = state.rng_pieces(torch.distributed.get_rank(), torch.distributed.get_world_size())
        read_into(pieces + rng, folder)
        if rng:
            state.set_rng_states(rng)
        if with_optimizer:
            state.set_optimizer_step(
                self.model, self.optimizer, description["optimizer"]["step"] or 0
            )
            self.schedule.step(description["schedule"]["num_steps"] - self.schedule.num_steps)
        else:
            self.optimizer.reload_model_params()

    @property
    def _layout(self) -> dict[str, Any]:
        sizes = {name: getattr(self.topology, name).size for name in ("tp", "pp", "dp")}
        return {"backend": "megatron", **sizes, "device": self.device.type}

    def _sum_gradients(self, work: Work) -> list[dict[str, Tensor]]:
        def finish(place: int, scores: tuple[Tensor, Tensor]) -> tuple[Tensor, int, Any]:
            loss, sums = work[place][1](*scores)
            return loss, 0, sums

        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        return self._run_schedule(self.ddp, [b for b, _ in work], finish, forward_only=False)

    @torch.no_grad()
    def _score(self, model: PolicyModel, batches: Sequence[MicroBatch]) -> Sequence[Tensor | None]:
        def finish(place: int, scores: tuple[Tensor, Tensor]) -> tuple[Tensor, int, Tensor]:
            return scores[0].new_zeros(()), 0, scores[0]

        return self._run_schedule(model, batches, finish, forward_only=True) or [None] * len(
            batches
        )

    def _run_schedule(
        self,
        model: torch.nn.Module,
        batches: Sequence[MicroBatch],
        finish: Callable[[int, Any], tuple[Tensor, int, Any]],
        *,
        forward_only: bool,
    ) -> list[Any]:
        """On the last stage, the third value that `finish` gave for each micro-batch."""

        def forward_step(places: Iterator[int], model: torch.nn.Module) -> tuple[Any, Any]:
            place = next(places)
            batch = batches[place]
            output = model(batch, Scoring(batch.rows, batch.targets, batch.temperature))
            return output, lambda scores: finish(place, scores)

        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(range(len(batches))),
            model=model,
            num_microbatches=len(batches),
            # Unused: with variable lengths, each stage is sent the shape.
            seq_length=self.packing.length_multiple,
            micro_batch_size=1,
            forward_only=forward_only,
        )
