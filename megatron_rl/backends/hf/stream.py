"""Streams the trained model to a generator that takes whole Hugging Face tensors."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megatron_rl.algorithms.columns import LOG_PROB
from megatron_rl.backends.hf.model import score
from megatron_rl.backends.hf.stored_form import HFStoredForm
from megatron_rl.batch.packing import Packing, score_tokens
from megatron_rl.batch.tokens import TokenBatch
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.job import Job

if TYPE_CHECKING:
    from megatron_rl.backends.hf.adapters import PeftAdapter


class HFPolicyStream:
    """Collective over both roles. A rank that only generates has no model.

    Each trainer has all the weights, so only under split placement do any travel.
    """

    def __init__(
        self, model: Any, form: HFStoredForm, peft: "PeftAdapter | None", job: Job
    ) -> None:
        self._model, self._form, self._peft, self._job = model, form, peft, job
        unmerged = peft.base_tensors().items() if peft else None
        first = form.trained_tensors(model, unmerged) if job.everyone.rank == 0 else ()
        self.shapes = job.everyone.broadcast({n: (t.shape, t.dtype) for n, t in first}, 0)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        if not self._job.rollout_ranks:
            yield from self._own_tensors()
            return
        devices = self._job.devices
        assert devices.group
        own = self._own_tensors() if devices.rank == 0 else None
        for name, (shape, dtype) in self.shapes.items():
            tensor = torch.empty(shape, dtype=dtype, device=current_device())
            if own:
                tensor.copy_(next(own)[1])
            devices.group.broadcast(tensor, 0).wait()
            if self._job.generates:
                yield name, tensor

    @torch.no_grad()
    def score(self, batch: TokenBatch, temperature: float) -> Tensor | None:
        if (model := self._model) is None:
            return None
        packing = Packing(shares_prompts=False)
        return score_tokens(
            batch, packing, model.device, temperature, lambda b: score(model, b)[LOG_PROB]
        )

    def _own_tensors(self) -> Iterator[tuple[str, Tensor]]:
        merged = self._peft.merged_tensors() if self._peft else None
        return self._form.trained_tensors(self._model, merged)
