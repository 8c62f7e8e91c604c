"""Gemma 4's mixture, whose router, experts and shared expert each normalise the residual anew."""

from typing import Any

import torch
from torch import Tensor

from megatron_rl.backends.megatron.model.layers import RMSNorm

_NORMS = ("router", "pre_experts", "post_experts", "pre_shared", "post_shared")


class BranchNorms:
    """Hooks around Megatron's mixture, so they hold for whichever forward runs its experts.

    The layer has no norm before this mixture, which therefore gets the residual itself.
    """

    def __init__(self, mlp: Any) -> None:
        config = mlp.config
        for name in _NORMS:
            norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
            mlp.add_module(f"{name}_norm", norm)
        scales = torch.nn.Parameter(norm.weight.new_empty(config.num_moe_experts))
        scales.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        mlp.router.expert_scales = scales
        mlp.use_shared_expert = False  # It would take the experts' input, and share their norm.
        self._mlp = mlp
        mlp.register_forward_pre_hook(self._before_experts)
        mlp.router.register_forward_pre_hook(self._before_router)
        mlp.router.register_forward_hook(self._after_router)
        mlp.register_forward_hook(self._after_experts)

    def _before_experts(self, mlp: Any, inputs: tuple[Tensor]) -> Tensor:
        (self._residual,) = inputs
        return mlp.pre_experts_norm(self._residual)

    def _before_router(self, router: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden = self._mlp.router_norm(self._residual)
        return hidden * hidden.shape[-1] ** -0.5, *inputs[1:]

    def _after_router(self, router: Any, inputs: Any, result: Any) -> tuple[Tensor, Tensor]:
        shares, is_chosen = result
        return shares * router.expert_scales, is_chosen

    def _after_experts(self, mlp: Any, inputs: Any, result: Any) -> tuple[Tensor, None]:
        shared = mlp.shared_experts(mlp.pre_shared_norm(self._residual))
        del self._residual
        return mlp.post_shared_norm(shared) + mlp.post_experts_norm(result[0]), None
