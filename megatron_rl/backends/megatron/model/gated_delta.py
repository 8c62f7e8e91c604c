"""A gated delta layer, on Megatron's parallel linear layers.

Megatron's own module needs `fla` and Transformer Engine. In megatron-core 0.16 it neither packs
samples nor decodes, and in no release can several samples go on from one prompt's state.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_rl.backends.megatron.cache_shapes import delta_shape
from megatron_rl.backends.megatron.model.layers import (
    FlatSeqParams,
    SplitByHead,
    column_linear,
    row_linear,
    run_core,
)
from megatron_rl.models.layer_specs import GatedDelta
from megatron_rl.ops.delta_states import DeltaInputs
from megatron_rl.ops.invariant_math import sigmoid, silu, softplus
from megatron_rl.ops.rowwise import rms_norm
from megatron_rl.runtime.device import current_device


class GatedDeltaLayer(SplitByHead):
    """All that belongs to a key head lies together, so TP cuts each parameter into plain runs."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        pg_collection: Any,
        spec: GatedDelta,
        **_: Any,
    ) -> None:
        super().__init__(config, pg_collection.tp)
        group, hidden = self.tp_group, config.hidden_size
        self._layer, self._shape = layer_number - 1, delta_shape(spec, group.size())
        ratio = spec.value_heads // spec.key_heads
        # A key head's outputs: what is convolved, then the output's gates, strengths and decays.
        self._widths = [self._shape.head_channels, ratio * spec.value_dim, ratio, ratio]
        self.in_proj = column_linear(config, group, hidden, spec.key_heads * sum(self._widths))
        self.taps = self.new_parameter(self._shape.channels, spec.conv_width)
        self.A_log = self.new_parameter(self._shape.value_heads, dtype=torch.float32)
        self.dt_bias = self.new_parameter(self._shape.value_heads)
        self.out_norm = _HeadNorm(config, spec.value_dim, group)
        self.out_proj = row_linear(config, group, spec.value_heads * spec.value_dim, hidden)

    def forward(
        self, hidden: Tensor, *, packed_seq_params: FlatSeqParams, **_: Any
    ) -> tuple[Tensor, Tensor | None]:
        params, shape = packed_seq_params, self._shape
        by_head = self.in_proj(hidden)[0].view(-1, shape.key_heads, sum(self._widths))
        mixed, gate, strength, rate = (
            part.contiguous().view(len(part), -1) for part in by_head.split(self._widths, dim=2)
        )
        decay = -self.A_log.exp() * softplus(rate.float() + self.dt_bias)

        def recur(mixed: Tensor, decay: Tensor, strength: Tensor, taps: Tensor) -> Tensor:
            inputs = DeltaInputs(mixed, decay, strength, taps, shape)
            return params.batch.recur(self._layer - params.first_layer, inputs)

        out = run_core(self, recur, mixed, decay, sigmoid(strength.float()), self.taps)
        return self.out_proj((self.out_norm(out).view_as(gate) * silu(gate))[:, None])


class _HeadNorm(torch.nn.Module):
    """All heads share its weight, which is kept in fp32 and is never zero-centred."""

    def __init__(self, config: TransformerConfig, size: int, group: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(size, device=current_device()))
        self._epsilon, self._group = config.layernorm_epsilon, group

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if weight.requires_grad:  # Each rank has some of the heads, and so a part of the gradient.
            weight = copy_to_tensor_model_parallel_region(weight, group=self._group)
        return rms_norm(x, weight.to(x.dtype), self._epsilon)
