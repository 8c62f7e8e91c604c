"""Megatron's DDP wrapper, optimizer and learning-rate schedule, from a run's settings."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import (
    ChainedOptimizer,
    MegatronOptimizer,
    OptimizerConfig,
    get_megatron_optimizer,
)
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_rl.backends.megatron.model.adapters import sum_adapter_gradients
from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.backends.megatron.model.topology import chunks_of
from megatron_rl.config import ModelSettings, OptimizerSettings
from megatron_rl.config.peer_flags import offloaded_fraction, overrides_for
from megatron_rl.config.spec import TrainedRole
from megatron_rl.runtime.device import share_out_cores


class GuardedOptimizer(ChainedOptimizer):
    """Megatron's `step` finds the norm, clips, and only then changes the state."""

    _norm = 0.0
    _before_change: Callable[[], None] = staticmethod(lambda: None)

    def step_if_finite(self, before_change: Callable[[], None]) -> float:
        """Returns the gradient's norm."""
        self._before_change = before_change
        return float(self.step()[1])

    def get_grad_norm(self) -> Any:
        self._norm = super().get_grad_norm()
        return self._norm

    def step_with_ready_grads(self) -> bool:
        if not math.isfinite(self._norm):
            return False
        self._before_change()
        return super().step_with_ready_grads()


def wrap_in_ddp(
    chunks: Sequence[PolicyModel], built: ModelSettings
) -> list[DistributedDataParallel]:
    ddp_config = DistributedDataParallelConfig(
        use_distributed_optimizer=built.layout.use_distributed_optimizer,
        **{"grad_reduce_in_fp32": True} | overrides_for("ddp", built.megatron),
    )
    shared = chunks[0].config
    wrapped = [DistributedDataParallel(shared, replace(ddp_config), chunk) for chunk in chunks]
    connect_gradient_sync(wrapped)
    return wrapped


def connect_gradient_sync(wrapped: Sequence[DistributedDataParallel]) -> None:
    """Has Megatron's schedule sum the gradients over ranks once, after the last micro-batch."""
    shared = wrapped[0].config
    shared.finalize_model_grads_func = _finalize_without_scaling
    if wrapped[0].ddp_config.overlap_grad_reduce:
        pauses = [ddp.no_sync for ddp in wrapped]
        shared.no_sync_func = pauses if len(pauses) > 1 else pauses[0]


def build_optimizer(wrapped: list[DistributedDataParallel], built: TrainedRole) -> GuardedOptimizer:
    settings = built.optimizer
    optimizer_config = OptimizerConfig(
        optimizer=settings.optimizer,
        lr=settings.lr,
        min_lr=settings.min_lr,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.adam_beta1,
        adam_beta2=settings.adam_beta2,
        adam_eps=settings.adam_eps,
        sgd_momentum=settings.sgd_momentum,
        clip_grad=settings.clip_grad,
        bf16=built.model.bf16,
        params_dtype=wrapped[0].config.params_dtype,
        use_distributed_optimizer=built.layout.use_distributed_optimizer,
        **overrides_for("optimizer", built.megatron)
        | {"optimizer_offload_fraction": offloaded_fraction(built.megatron)},
    )
    build = build_offloaded if optimizer_config.optimizer_cpu_offload else get_megatron_optimizer
    # Where only the experts have adapters, the part for the other weights is an empty stub.
    parts = [p for p in build(optimizer_config, wrapped).chained_optimizers if p.optimizer]
    for part in parts:
        # Without Transformer Engine and Apex, Megatron takes torch's AdamW in its slowest form.
        if type(part.optimizer) is torch.optim.AdamW:
            for group in part.optimizer.param_groups:
                group["fused"] = True
    return GuardedOptimizer(parts)


def build_schedule(
    optimizer: MegatronOptimizer, settings: OptimizerSettings, steps: int
) -> OptimizerParamScheduler:
    """Counts steps. It is also what keeps weight decay off the norms and biases."""
    # Where nothing decays, the run's length stays out of the state, so a lengthened run is equal.
    decay_steps = 0 if settings.lr_decay_style == "constant" else settings.lr_decay_iters or steps
    return OptimizerParamScheduler(
        optimizer,
        init_lr=settings.lr_warmup_init,
        max_lr=settings.lr,
        min_lr=settings.min_lr,
        lr_warmup_steps=settings.lr_warmup_iters,
        # Megatron asks for a decay longer than the warm-up even where nothing decays.
        lr_decay_steps=max(decay_steps, settings.lr_warmup_iters + 1),
        lr_decay_style=settings.lr_decay_style,
        start_wd=settings.weight_decay,
        end_wd=settings.weight_decay,
        wd_incr_steps=1,
        wd_incr_style="constant",
    )


def _finalize_without_scaling(model: list[torch.nn.Module], _tokens: Any, **options: Any) -> None:
    """Reduces the gradients without scaling them, as each loss term has its own denominator."""
    if tower := chunks_of(model)[0].tower:
        tower.backward()
    finalize_model_grads(model, None, **options)
    sum_adapter_gradients(model)


def build_offloaded(
    config: OptimizerConfig, wrapped: list[DistributedDataParallel]
) -> MegatronOptimizer:
    """Builds Megatron's HybridDeviceOptimizer, which keeps masters and moments in host memory."""
    share_out_cores()  # A rank with a GPU has had one thread so far.
    with torch.no_grad():  # Otherwise 0.16's shards of fp32 parameters are no leaves, and refused.
        optimizer = get_megatron_optimizer(config, wrapped)
    for part in optimizer.chained_optimizers:
        if part.optimizer:
            part.optimizer.register_step_pre_hook(_hand_over_device_gradients)
    # Megatron first builds one with masters of the whole parameters, which a cycle keeps alive.
    gc.collect()
    if torch.cuda.is_available():
        torch._C._host_emptyCache()  # Or its pinned memory would stay with this process.
    return optimizer


def _hand_over_device_gradients(hybrid: HybridDeviceOptimizer, *_: Any) -> None:
    """Mends two faults of 0.16 in the part that stays on the device.

    It gives an fp32 parameter no gradient, and widens a bf16 gradient on a stream that the update
    does not wait for.
    """
    for shard, master in hybrid.param_to_inner_param.items():
        if shard not in hybrid.gpu_params_map_cpu_copy:
            master.grad = shard.decoupled_grad = shard.decoupled_grad.float()
