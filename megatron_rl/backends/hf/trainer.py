"""Updates a transformers model as the Megatron backend would: fp32 masters, summed gradients."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm

from megatron_rl.algorithms.columns import OLD, Loss, LossReport, detached
from megatron_rl.backends.frozen import FrozenModel
from megatron_rl.backends.hf.model import changing_tensors, fingerprint, score, text_parameters
from megatron_rl.backends.hf.stored_form import HFStoredForm
from megatron_rl.backends.host_resident import HostResident
from megatron_rl.backends.protocols import TokenScorer, UpdateResult, Work
from megatron_rl.batch.packing import MicroBatchPlan, Packing
from megatron_rl.checkpoint.dcp_io import prepare_write, read_tensors
from megatron_rl.config import OptimizerSettings
from megatron_rl.config.spec import TrainedRole
from megatron_rl.models import value_head
from megatron_rl.models.stored.precision import DEFAULT_PRECISION, Precision
from megatron_rl.ops.invariant_math import accurate_norm
from megatron_rl.runtime.ranks import Ranks

if TYPE_CHECKING:
    from megatron_rl.backends.hf.adapters import PeftAdapter


class HFTrainer:
    def __init__(
        self,
        model: Any,
        frozen: Mapping[str, FrozenModel],
        form: HFStoredForm | None,
        replicas: Ranks,
        settings: TrainedRole,
        steps: int,
        peft: "PeftAdapter | None",
    ) -> None:
        self.model, self._form, self._peft = model, form, peft
        models = {OLD: FrozenModel(model), **frozen}
        self.scorers: dict[str, TokenScorer] = {n: partial(_score, m) for n, m in models.items()}
        self.device, self.dtype, self.replicas = model.device, model.dtype, replicas
        # A layer has about 12 h² products for each token, and 2 h for each pair of them.
        hidden = model.get_input_embeddings().weight.shape[1]
        self.packing = Packing(
            settings.batch.micro_batch_size,
            settings.batch.max_tokens_per_gpu,
            shares_prompts=False,
            pairs_per_token=6 * hidden,
        )
        self._settings, self._run_steps = settings.optimizer, steps
        self._steps_done = self._updates_done = 0
        self.before_change: Callable[[], None] = lambda: None
        self._layout = {"backend": "hf", "dp": replicas.size, "device": self.device.type}
        self._rng_key = f"rng_state.cpu.{replicas.rank}"
        self._kept_rng: dict[str, Tensor] = {}
        self._keeps_rng = not hasattr(model, value_head.MODULE)  # The policy's trainer has it.

        self._parameters = {
            n: p for n, p in model.named_parameters() if p.requires_grad or not peft
        }
        self._masters = {name: p.detach().float() for name, p in self._parameters.items()}
        sizes = [master.numel() for master in self._masters.values()]
        self._gradients = torch.zeros(sum(sizes), device=self.device)
        for master, part in zip(self._masters.values(), self._gradients.split(sizes), strict=True):
            master.grad = part.view_as(master)
        self._optimizer = self._build_optimizer()
        self._set_updates_done(0)

    def gradient_norm(self, work: Work) -> float:
        self._sum_gradients(work)
        return float(accurate_norm(self._gradients))

    def update(self, work: Work) -> UpdateResult:
        reports = self._sum_gradients(work)
        norm = float(accurate_norm(self._gradients))
        if 0 < self._settings.clip_grad < norm + 1e-6:
            self._gradients *= self._settings.clip_grad / (norm + 1e-6)

        lr = learning_rate(self._settings, self._steps_done, self._run_steps)
        if math.isfinite(norm):
            self.before_change()
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._optimizer.step()
            self._updates_done += 1
            for name, master in self._masters.items():
                self._parameters[name].data.copy_(master)
        return UpdateResult(LossReport.sum(self.replicas.concatenate(reports)), norm, lr)

    def take_flops(self) -> None:
        """Returns None, since the FLOPs of an arbitrary architecture are not known."""

    def end_step(self) -> None:
        self._steps_done += 1

    def has_finite_weights(self) -> bool:
        return bool(get_total_norm(self._parameters.values()).isfinite())

    def hf_tensors(self, precision: Precision = DEFAULT_PRECISION) -> Iterator[tuple[str, Tensor]]:
        if self.replicas.rank or not self._form:
            return iter(())
        if self._peft:
            return self._peft.merged(self._form, precision)
        return self._form.tensors(self.model, self.dtype, precision.choose(self.dtype))

    def adapter_tensors(self, ranks: Ranks | None = None) -> dict[str, Tensor]:
        assert self._peft
        return {} if self.replicas.rank else self._peft.tensors()

    def weights_fingerprint(self) -> str:
        return fingerprint(self.model)

    def describe(self, ranks: Ranks) -> dict[str, Any]:
        names = {master: name for name, master in self._masters.items()}
        keys = ("betas", "eps", "momentum", "weight_decay")
        groups = [
            {k: group[k] for k in keys if k in group}
            | {"keys": sorted(names[p] for p in group["params"])}
            for group in self._optimizer.param_groups
        ]
        kind = type(self._optimizer)
        return {
            "optimizer": {
                "kind": self._settings.optimizer,
                "class": f"{kind.__module__}.{kind.__name__}",
                "decoupled_weight_decay": kind is torch.optim.AdamW,
                "amsgrad": any(group.get("amsgrad") for group in self._optimizer.param_groups),
                "step": self._updates_done,
                "groups": groups,
            },
            "schedule": {"num_steps": self._steps_done},
            "layout": self._layout,
        }

    def keep_rng(self) -> None:
        self._kept_rng = {self._rng_key: torch.get_rng_state()}

    def prepare_save(self, folder: Path, ranks: Ranks, *, copy: bool) -> Callable[[], None]:
        """Every rank has all of the state, and torch shares out the writing."""
        rng = self._kept_rng or {self._rng_key: torch.get_rng_state()}
        tensors = self._saved_tensors() | (rng if self._keeps_rng else {})
        if ranks.rank == 0 and self._form and not self._peft:
            self._form.save(folder, self.dtype)
        return prepare_write(tensors, folder, ranks, copy)

    def load(self, folder: Path, description: Mapping[str, Any], *, with_optimizer: bool) -> None:
        rng = torch.get_rng_state()
        is_own = self._keeps_rng and description["layout"] == self._layout
        own = {self._rng_key: rng} if is_own else {}
        read_tensors(self._state(with_optimizer=with_optimizer) | own, folder)
        torch.set_rng_state(rng)
        if with_optimizer:
            self._steps_done = description["schedule"]["num_steps"]
            self._set_updates_done(description["optimizer"]["step"])
            return
        for name, master in self._masters.items():
            master.copy_(self._parameters[name].detach())

    def _sum_gradients(self, work: Work) -> list[LossReport]:
        self._gradients.zero_()
        _start_pass(self.model)
        reports = [self._accumulate(plan, loss) for plan, loss in work]
        if self.replicas.size > 1:
            dist.all_reduce(self._gradients, group=self.replicas.group)
        return reports

    def _accumulate(self, plan: MicroBatchPlan, loss: Loss) -> LossReport:
        output = loss(score(self.model, plan.build()) | plan.columns(loss.columns))
        output.loss.backward()
        if tower := getattr(self.model, "tower", None):
            tower.backward()
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                self._masters[name].grad.add_(parameter.grad)
                parameter.grad = None
        return LossReport.of(detached(output))

    def _build_optimizer(self) -> torch.optim.Optimizer:
        settings, decays = self._settings, dict[bool, list[Tensor]]({True: [], False: []})
        # A vision tower gets no gradient, and must stay as it is.
        in_text_model = text_parameters(self.model)
        for name, master in self._masters.items():
            decays[master.dim() > 1 and self._parameters[name] in in_text_model].append(master)
        groups = [
            {"params": decays[True], "weight_decay": settings.weight_decay},
            {"params": decays[False], "weight_decay": 0.0},
        ]
        if settings.optimizer == "sgd":
            return torch.optim.SGD(groups, momentum=settings.sgd_momentum)
        betas = (settings.adam_beta1, settings.adam_beta2)
        return torch.optim.AdamW(groups, betas=betas, eps=settings.adam_eps, fused=True)

    def _set_updates_done(self, count: int) -> None:
        """Also creates the moments, which an optimizer has only after its first update."""
        self._updates_done = count
        for master in self._masters.values():
            state = self._optimizer.state[master]
            state.update(
                {n: torch.zeros_like(master) for n in self._settings.moments if n not in state}
            )
            if self._settings.optimizer == "adam":
                state["step"] = torch.tensor(float(count), device=self.device)

    def _saved_tensors(self) -> dict[str, Tensor]:
        return self._state(with_optimizer=True)

    def _state(self, *, with_optimizer: bool) -> dict[str, Tensor]:
        tensors = changing_tensors(self.model)
        for name, master in self._masters.items() if with_optimizer else ():
            if tensors[name].dtype != torch.float32:
                tensors[f"optimizer.state.fp32_param.{name}"] = master
            for moment in self._settings.moments:
                tensors[f"optimizer.state.{moment}.{name}"] = self._optimizer.state[master][moment]
        return tensors


class HostResidentTrainer(HFTrainer):
    """It waits in host memory, with its optimizer."""

    def __init__(self, *arguments: Any, shares_base: bool) -> None:
        super().__init__(*arguments)
        state = super()._saved_tensors()
        weights = self._parameters.values() if shares_base else self.model.parameters()
        self._host = HostResident(weights, state.values(), [self._gradients])
        self._tensors = {name: self._host.on_host(tensor) for name, tensor in state.items()}
        self.scorers = {OLD: partial(_score, FrozenModel(self.model, self._host.scoring))}

    def update(self, work: Work) -> UpdateResult:
        with self._host.training():
            return super().update(work)

    def has_finite_weights(self) -> bool:
        with self._host.scoring():
            return super().has_finite_weights()

    def load(self, folder: Path, description: Mapping[str, Any], *, with_optimizer: bool) -> None:
        with self._host.training():
            super().load(folder, description, with_optimizer=with_optimizer)

    def _saved_tensors(self) -> dict[str, Tensor]:
        return self._tensors


@torch.no_grad()
def _score(
    scoring: FrozenModel, plans: Sequence[MicroBatchPlan], outputs: Sequence[str]
) -> dict[str, Tensor]:
    _start_pass(scoring.model)
    with scoring.in_use():
        scores = (score(scoring.model, plan.build()) for plan in plans)
        parts = [[own[name] for name in outputs] for own in scores]
    return dict(zip(outputs, map(torch.cat, zip(*parts, strict=True)), strict=True))


def _start_pass(model: Any) -> None:
    if tower := getattr(model, "tower", None):
        tower.start_pass()


def learning_rate(settings: OptimizerSettings, steps_done: int, run_steps: int) -> float:
    """Returns the rate of Megatron's scheduler, which this backend must not import."""
    peak, floor, warmup = settings.lr, settings.min_lr, settings.lr_warmup_iters
    end = settings.lr_decay_iters or run_steps
    if warmup and steps_done <= warmup:
        return settings.lr_warmup_init + (peak - settings.lr_warmup_init) * steps_done / warmup
    if settings.lr_decay_style == "constant":
        return peak
    if steps_done > end:
        return floor
    if settings.lr_decay_style == "inverse-square-root":
        return max(floor, peak * math.sqrt(max(warmup, 1) / max(steps_done, 1)))
    progress = (steps_done - warmup) / (end - warmup)
    is_linear = settings.lr_decay_style == "linear"
    left = 1 - progress if is_linear else (1 + math.cos(math.pi * progress)) / 2
    return floor + left * (peak - floor)
