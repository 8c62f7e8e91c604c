"""DeepSeek's latent attention, on Megatron's parallel linear layers and under Megatron's names.

Megatron's own module makes its RoPE from a sequence's length, so it cannot take the positions of
packed samples that share a prompt. In megatron-core 0.21 it also needs Transformer Engine.
"""

from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
)
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor
from torch.nn.functional import pad

from megatron_rl.backends.megatron.model.layers import (
    FlatSeqParams,
    RMSNorm,
    WholeLinear,
    column_linear,
    row_linear,
    run_core,
)
from megatron_rl.models.layer_specs import LatentAttention
from megatron_rl.ops.invariant_linear import project
from megatron_rl.ops.rowwise import rotate
from megatron_rl.ops.varlen_attention import Softmax


class LatentSelfAttention(MegatronModule):
    """TP splits the heads. Every rank has the small projections that make the latents."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        pg_collection: Any,
        spec: LatentAttention,
        **_: Any,
    ) -> None:
        super().__init__(config)
        self.tp_group = group = pg_collection.tp
        self._layer, self._spec, self._heads = layer_number - 1, spec, spec.heads // group.size()
        self._softmax = Softmax(spec.scale)
        hidden, queries = config.hidden_size, spec.heads * (spec.plain_dim + spec.rope_dim)
        if (rank := spec.query_rank) is None:
            self.linear_q_proj = column_linear(config, group, hidden, queries)
        else:
            self.linear_q_down_proj = WholeLinear(config, hidden, rank, spec.bias)
            self.q_layernorm = RMSNorm(config, rank, spec.norm_epsilon)
            self.linear_q_up_proj = column_linear(config, group, rank, queries)
        rank, expanded = spec.latent_rank, spec.heads * (spec.plain_dim + spec.value_dim)
        self.linear_kv_down_proj = WholeLinear(config, hidden, rank + spec.rope_dim, spec.bias)
        self.kv_layernorm = RMSNorm(config, rank, spec.norm_epsilon)
        self.linear_kv_up_proj = column_linear(config, group, rank, expanded)
        self.linear_proj = row_linear(config, group, spec.heads * spec.value_dim, hidden, spec.bias)

    def forward(
        self, hidden: Tensor, *, packed_seq_params: FlatSeqParams, **_: Any
    ) -> tuple[Tensor, Tensor | None]:
        params, spec = packed_seq_params, self._spec
        query = self._queries(hidden).view(-1, self._heads, spec.plain_dim + spec.rope_dim)
        plain_query, rope_query = query.split([spec.plain_dim, spec.rope_dim], dim=2)
        latent, rope_key = self.linear_kv_down_proj(hidden).split(
            [spec.latent_rank, spec.rope_dim], dim=2
        )
        parts = (
            plain_query,
            self._rotated(rope_query, params),
            self.kv_layernorm(latent),
            self._rotated(self._for_all_heads(rope_key), params),
        )
        attend = self._attend_to_latents if params.batch.is_cached else self._attend_to_heads
        return self.linear_proj(attend(params, *parts).reshape(len(query), 1, -1))

    def _queries(self, hidden: Tensor) -> Tensor:
        if self._spec.query_rank is None:
            return self.linear_q_proj(hidden)[0]
        return self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)))[0]

    def _for_all_heads(self, key: Tensor) -> Tensor:
        """Either way, backward sums the key's gradient over all ranks' heads."""
        if self.config.sequence_parallel:
            return gather_from_sequence_parallel_region(key.contiguous(), group=self.tp_group)
        return copy_to_tensor_model_parallel_region(key, group=self.tp_group)

    def _rotated(self, x: Tensor, params: FlatSeqParams) -> Tensor:
        # Queries and keys are reordered alike, so their products stay the same.
        halves = torch.cat([x[..., 0::2], x[..., 1::2]], dim=2) if self._spec.interleaved else x
        return rotate(halves, *params.rotation)

    def _attend_to_heads(
        self, params: FlatSeqParams, plain: Tensor, rope: Tensor, latent: Tensor, rope_key: Tensor
    ) -> Tensor:
        """Expands every head's keys and values, which is the least work for whole sequences."""
        spec = self._spec
        expanded = self.linear_kv_up_proj(latent)[0].view(len(plain), self._heads, -1)
        plain_key, value = expanded.split([spec.plain_dim, spec.value_dim], dim=2)
        query = torch.cat([plain, rope], dim=2)
        key = torch.cat([plain_key, rope_key.expand_as(rope)], dim=2)
        # The kernels want heads of one size, and zeros change no product.
        size = max(query.shape[2], spec.value_dim)
        heads = [
            t if t.shape[2] == size else pad(t, (0, size - t.shape[2])) for t in (query, key, value)
        ]
        attend = partial(
            params.batch.attend, self._layer - params.first_layer, softmax=self._softmax
        )
        return run_core(self, attend, *heads)[..., : spec.value_dim]

    def _attend_to_latents(
        self, params: FlatSeqParams, plain: Tensor, rope: Tensor, latent: Tensor, rope_key: Tensor
    ) -> Tensor:
        """Applies the expansion to the queries and the results, so the cache stays small."""
        spec, layer = self._spec, self._layer - params.first_layer
        adapter = self.linear_kv_up_proj.adapter
        to_keys, to_values = self._by_head(self.linear_kv_up_proj.weight)
        absorbed = project(plain, to_keys.mT)
        if adapter is not None:
            down, up = adapter()
            low_to_keys, low_to_values = self._by_head(up)
            absorbed += project(project(plain, low_to_keys.mT), down.t())
        query, key = torch.cat([absorbed, rope], dim=2), torch.cat([latent, rope_key], dim=2)
        out = params.batch.attend(layer, query, key, key[..., : spec.latent_rank], self._softmax)
        values = project(out, to_values)
        if adapter is not None:
            values += project(project(out, down), low_to_values)
        return values

    def _by_head(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Splits the expansion's rows into each head's for its keys, and for its values."""
        by_head = rows.view(self._heads, -1, rows.shape[1])
        return by_head.split([self._spec.plain_dim, self._spec.value_dim], dim=1)
