"""Updates through Megatron's pipeline schedules."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_rl.algorithms.packing import MicroBatch, Packing
from megatron_rl.backends.base import Loss, UpdateResult
from megatron_rl.backends.megatron.hf_weights import gather_hf_tensors
from megatron_rl.backends.megatron.layers import Scoring
from megatron_rl.backends.megatron.model import PolicyModel
from megatron_rl.backends.megatron.optimizer import build_optimizer, build_schedule, wrap_in_ddp
from megatron_rl.backends.megatron.topology import Topology
from megatron_rl.config import Config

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
        self._temperature = config.train_sampling.log_prob_temperature

    def log_probs(self, batches: Sequence[MicroBatch]) -> Sequence[Tensor | None]:
        return self._score(self.model, batches)

    def reference_log_probs(self, batches: Sequence[MicroBatch]) -> Sequence[Tensor | None]:
        if self._reference is None:
            raise RuntimeError("this trainer was built without a reference model")
        return self._score(self._reference, batches)

    def update(self, batches: Sequence[MicroBatch], losses: Sequence[Loss]) -> UpdateResult:
        def finish(place: int, scores: tuple[Tensor, Tensor]) -> tuple[Tensor, int, Any]:
            loss, sums = losses[place](*scores)
            return loss, 0, sums

        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        reports = self._run_schedule(self.ddp, batches, finish, forward_only=False)
        lr = self.schedule.get_lr({})
        _, grad_norm, _ = self.optimizer.step()

        own = [{name: float(value) for name, value in report.items()} for report in reports]
        sums: Counter[str] = Counter()
        for report in self.replicas.concatenate(self.topology.pp.concatenate(own)):
            sums.update(report)
        return UpdateResult(dict(sums), float(grad_norm), lr)

    def end_step(self) -> None:
        self.schedule.step(1)
        if self.ddp.ddp_config.overlap_param_gather:
            # The gather would wait for the next training pass, but the generator is next.
            self.ddp.start_param_sync(force_sync=True)

    def hf_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return gather_hf_tensors(self.model, self.model.architecture, self.topology)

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
            output = model(batch, Scoring(batch.rows, batch.targets, self._temperature))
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
