"""Megatron's HybridDeviceOptimizer, which keeps masters and moments in host memory."""

import gc
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

from megatron_rl.runtime.device import share_out_cores


def build_offloaded(
    config: OptimizerConfig, wrapped: list[DistributedDataParallel]
) -> MegatronOptimizer:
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
