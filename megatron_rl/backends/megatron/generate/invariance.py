"""Decides whether the generator can give a token the same bits in any batch, and sets that up."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_rl.backends.megatron.model.adapters import take_over_gate
from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.engine.cache import KVCache
from megatron_rl.ops.invariant_linear import invariant_linear, product_problem


def invariance_problem(model: PolicyModel, cache: KVCache) -> str:
    """Returns why a token's bits may depend on its batch, if they may. It is alike on all ranks."""
    if problem := product_problem(cache.device, model.config.params_dtype):
        return problem
    if cache.copies_pages:
        return "our attention kernels do not take this model's heads"
    if model.config.moe_router_dtype == "fp64":
        return "a library computes the routers in fp64"
    return ""


def use_invariant_gates(model: PolicyModel) -> None:
    """Megatron's routers and shared gates multiply by themselves. It precedes `add_adapter`."""
    for layer in model.decoder.layers:
        if router := getattr(layer.mlp, "router", None):
            router.gating = partial(_gating, router)
            if layer.mlp.use_shared_expert:
                take_over_gate(layer.mlp.shared_experts)


def _gating(router: Any, hidden: Tensor) -> Tensor:
    logits = invariant_linear(hidden, router.weight, torch.float32)
    return logits if router.bias is None else logits + router.bias
