"""Megatron's self-attention, around a core that asks the batch which tokens see which."""

from copy import copy
from functools import partial
from typing import Any

from megatron.core.tensor_parallel import all_gather_last_dim_from_tensor_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from megatron_rl.backends.megatron.model.layers import FlatSeqParams, SplitByHead
from megatron_rl.models.layer_specs import Attention
from megatron_rl.ops.rowwise import rotate
from megatron_rl.ops.varlen_attention import Softmax


class GroupedAttention(SelfAttention):
    def __init__(
        self, config: TransformerConfig, submodules: Any, *, spec: Attention, **options: Any
    ) -> None:
        # Megatron has one setting for the biases of this layer's output and of the MLP.
        config, submodules = copy(config), copy(submodules)
        config.add_bias_linear = spec.output_bias
        submodules.core_attention = partial(FlatAttention, spec=spec)
        super().__init__(config, submodules, **options)
        self._spec = spec

    def get_query_key_value_tensors(self, hidden: Tensor, *args: Any, **options: Any) -> Any:
        """Where TP ranks share a KV head, each takes a part of that head's queries.

        megatron-core 0.16 does the same, but in the trainer's TP group whatever its own is, and it
        leaves the gates whole.
        """
        spec, group = self._spec, self.tp_group
        if group.size() <= spec.kv_heads:
            return super().get_query_key_value_tensors(hidden, *args, **options)
        sharers = group.size() // spec.kv_heads
        kv_head, place = divmod(group.rank(), sharers)
        mixed = all_gather_last_dim_from_tensor_parallel_region(self.linear_qkv(hidden)[0], group)
        heads = mixed.unflatten(-1, (spec.kv_heads, -1, spec.head_dim))[:, :, kv_head]
        *of_queries, key, value = heads.split(
            [spec.heads // spec.kv_heads] * (1 + spec.gated) + [1, 1], dim=2
        )
        query, *gate = (tensor.chunk(sharers, dim=2)[place] for tensor in of_queries)
        if spec.qk_norm:
            query, key = self.q_layernorm(query.contiguous()), self.k_layernorm(key.contiguous())
        return query, key, value, *gate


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
        if spec.rope_dim:
            query, key = rotate(query, *params.rotation), rotate(key, *params.rotation)
        softmax = Softmax(spec.head_dim**-0.5, spec.window, self.softmax_offset)
        out = params.batch.attend(self._layer - params.first_layer, query, key, value, softmax)
        return out.reshape(out.shape[0], 1, -1)
