"""Megatron's self-attention, around a core that asks the batch which tokens see which."""

from copy import copy
from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    all_gather_last_dim_from_tensor_parallel_region,
    copy_to_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from megatron_rl.backends.megatron.model.layers import FlatSeqParams, RMSNorm, SplitByHead
from megatron_rl.models.layer_specs import Attention
from megatron_rl.ops.invariant_linear import is_batch_invariant, project
from megatron_rl.ops.rowwise import rms_norm, rotate
from megatron_rl.ops.varlen_attention import Softmax
from megatron_rl.runtime.device import current_device
from megatron_rl.runtime.ranks import ordered_all_reduce


class GroupedAttention(SelfAttention):
    def __init__(
        self, config: TransformerConfig, submodules: Any, *, spec: Attention, **options: Any
    ) -> None:
        # Megatron has one setting for the biases of this layer's output and of the MLP.
        config, submodules = copy(config), copy(submodules)
        config.add_bias_linear = spec.output_bias
        config.num_query_groups, config.kv_channels = spec.kv_heads, spec.head_dim
        submodules.core_attention = partial(FlatAttention, spec=spec)
        if spec.values_from_keys:
            submodules.linear_qkv = partial(_without_values, submodules.linear_qkv, spec)
        super().__init__(config, submodules, **options)
        self._spec = spec
        if spec.norm_spans_heads:
            self.q_layernorm, self.k_layernorm = (
                NormOverHeads(config, heads * spec.head_dim, self.tp_group)
                for heads in (spec.heads, spec.kv_heads)
            )

    def get_query_key_value_tensors(self, hidden: Tensor, *args: Any, **options: Any) -> Any:
        """Where TP ranks share a KV head, each takes a part of that head's queries.

        megatron-core 0.16 does the same, but in the trainer's TP group whatever its own is, and it
        leaves the gates whole. It also knows no values that come from the keys' projection.
        """
        spec, group = self._spec, self.tp_group
        if group.size() <= spec.kv_heads and not spec.values_from_keys:
            return super().get_query_key_value_tensors(hidden, *args, **options)
        sharers = max(group.size() // spec.kv_heads, 1)
        kv_head, place = divmod(group.rank(), sharers)
        sizes = [spec.heads // spec.kv_heads] * (1 + spec.gated) + [1] * spec.kv_projections
        mixed = self.linear_qkv(hidden)[0]
        if sharers > 1:
            mixed = all_gather_last_dim_from_tensor_parallel_region(mixed, group)
            mixed = mixed.chunk(spec.kv_heads, dim=-1)[kv_head]
        by_kv_head = mixed.unflatten(-1, (-1, sum(sizes), spec.head_dim))
        parts = [part.flatten(2, 3) for part in by_kv_head.split(sizes, dim=3)]
        *of_queries, key, value = [*parts, parts[-1]] if spec.values_from_keys else parts
        query, *gate = (tensor.chunk(sharers, dim=2)[place] for tensor in of_queries)
        if spec.qk_norm:
            query, key = self.q_layernorm(query.contiguous()), self.k_layernorm(key.contiguous())
        return query, key, value, *gate


def _without_values(build: Any, spec: Attention, inputs: int, outputs: int, **options: Any) -> Any:
    return build(inputs, outputs - spec.kv_heads * spec.head_dim, **options)


class NormOverHeads(RMSNorm):
    """One RMSNorm over all the heads, of which a TP rank has some.

    Each rank holds the whole weight, and Megatron sums its gradient over TP, as for any QK norm.
    """

    def __init__(self, config: TransformerConfig, width: int, group: Any) -> None:
        super().__init__(config, width, config.layernorm_epsilon)
        self._group = group

    def forward(self, heads: Tensor) -> Tensor:
        x, group, width = heads.flatten(-2), self._group, len(self.weight)
        if group.size() == 1:
            return super().forward(x).view_as(heads)
        own, wide = x.shape[-1], x.float()
        sharers = own * group.size() // width  # The ranks that have the same KV head.
        # As a product, which can be batch-invariant where torch's sum is not.
        squares = project(wide * wide, wide.new_ones(1, own))
        if is_batch_invariant():
            squares = ordered_all_reduce(group, squares)
        else:  # Both the sum and its gradient are added up over the ranks.
            squares = reduce_from_tensor_model_parallel_region(squares, group=group)
            squares = copy_to_tensor_model_parallel_region(squares, group=group)
        gain = self.weight.split(own)[group.rank() // sharers].float() + self._offset
        length = (squares / (width * sharers) + self.epsilon).sqrt()
        return (wide / length * gain).to(x.dtype).view_as(heads)


class FlatAttention(SplitByHead):
    """A `core_attention`: Megatron has projected and normalised what it gets."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        pg_collection: Any,
        spec: Attention,
        **_: Any,
    ) -> None:
        super().__init__(config, pg_collection.tp)
        self._layer, self._spec = layer_number - 1, spec
        heads = spec.heads // self.tp_group.size()
        self.softmax_offset = self.new_parameter(heads) if spec.sinks else None
        if spec.value_norm:
            ones = torch.ones(spec.head_dim, dtype=config.params_dtype, device=current_device())
            self.register_buffer("value_gains", ones, persistent=False)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        *,
        packed_seq_params: FlatSeqParams,
        **_: Any,
    ) -> Tensor:
        params, spec = packed_seq_params, self._spec
        query, key, value = query.squeeze(1), key.squeeze(1), value.squeeze(1)
        if spec.value_norm:
            value = rms_norm(value, self.value_gains, self.config.layernorm_epsilon)
        if spec.rope_dim:
            rotation = params.local_rotation if spec.local_rope else params.rotation
            query, key = rotate(query, *rotation), rotate(key, *rotation)
        softmax = Softmax(spec.scale or spec.head_dim**-0.5, spec.window, self.softmax_offset)
        out = params.batch.attend(self._layer - params.first_layer, query, key, value, softmax)
        return out.reshape(out.shape[0], 1, -1)
