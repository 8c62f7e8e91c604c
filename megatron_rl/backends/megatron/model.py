"""Megatron's GPTModel, with the one flat forward that training, prefill and decode share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from torch import Tensor

from megatron_rl.backends.megatron import layers
from megatron_rl.backends.megatron.architecture import Architecture
from megatron_rl.backends.megatron.parameters import local_parameters, parameter_specs
from megatron_rl.backends.megatron.topology import Topology
from megatron_rl.ops.log_probs import VocabShard
from megatron_rl.ops.native import has_kernels


class PolicyModel(GPTModel):
    """Its weights are unset until they are loaded or synced."""

    def __init__(
        self,
        config: TransformerConfig,
        architecture: Architecture,
        topology: Topology,
        padded_vocab_size: int,
    ) -> None:
        super().__init__(
            config,
            _block_spec(config, topology),
            vocab_size=padded_vocab_size,
            max_sequence_length=architecture.max_positions,
            pre_process=topology.is_first_stage,
            post_process=topology.is_last_stage,
            share_embeddings_and_output_weights=architecture.tied,
            position_embedding_type="rope",
            pg_collection=topology.groups,
        )
        self.architecture = architecture
        self.rotary_pos_emb.inv_freq = architecture.rope_frequencies.to(topology.device)
        self._first_layer = self.decoder.layers[0].layer_number - 1
        if self.post_process:
            self.output_layer = self._own_output_layer(topology)
        self._mark_sharded_parameters()

    def forward(self, batch: layers.FlatBatch, scoring: layers.Scoring | None = None) -> Any:
        """Hidden states [tokens, 1, hidden]; on the last stage, the scores if any are asked for."""
        hidden = self.embedding(batch.tokens[None], None) if self.pre_process else None
        angles = torch.outer(batch.positions.float(), self.rotary_pos_emb.inv_freq)
        params = layers.FlatSeqParams(batch=batch, first_layer=self._first_layer)
        if has_kernels(angles):
            params.rotation, rotary = (angles.cos(), angles.sin()), None
        else:
            rotary = angles.repeat(1, 2)[:, None, None]
        hidden = self.decoder(hidden, None, rotary_pos_emb=rotary, packed_seq_params=params)
        if scoring is None or not self.post_process:
            return hidden
        return self.scores(hidden, scoring)

    def scores(self, hidden: Tensor, scoring: layers.Scoring) -> tuple[Tensor, Tensor]:
        """Log-probabilities and entropy."""
        return self.output_layer(hidden, self._output_weight, scoring)

    def logits(self, hidden: Tensor) -> Tensor:
        """This rank's shard, padding included."""
        return self.output_layer(hidden, self._output_weight)

    @contextmanager
    def prepacked(self) -> Iterator[None]:
        """Speeds up inference for as long as the weights stay as they are."""
        linears = [
            m for m in self.modules() if isinstance(m, layers.ColumnLinear | layers.RowLinear)
        ]
        for linear in linears:
            linear.prepack(self._output_weight if linear.weight is None else linear.weight)
        try:
            yield
        finally:
            for linear in linears:
                linear.prepack(None)

    @property
    def _output_weight(self) -> Tensor:
        weight = self.output_layer.weight
        return self.shared_embedding_or_output_weight() if weight is None else weight

    def _own_output_layer(self, topology: Topology) -> layers.OutputLayer:
        layer = layers.OutputLayer(
            self.config.hidden_size,
            self.vocab_size,
            config=self.config,
            init_method=self.config.init_method,
            bias=False,
            skip_weight_param_allocation=True,
            tp_group=topology.groups.tp,
        )
        layer.weight = self.output_layer.weight
        width = self.vocab_size // topology.tp.size
        first_id = width * topology.tp.rank
        size = min(max(self.architecture.vocab_size - first_id, 0), width)
        layer.shard = VocabShard(first_id, size, topology.groups.tp)
        return layer

    def _mark_sharded_parameters(self) -> None:
        """Megatron marks them as it initialises them, and its gradient norm relies on the mark."""
        specs = parameter_specs(self.architecture)
        for name, parameter in local_parameters(self).items():
            axis = specs[name].axis
            if axis is not None and not hasattr(parameter, "tensor_model_parallel"):
                set_tensor_model_parallel_attributes(parameter, True, axis, 1)


def _block_spec(config: TransformerConfig, topology: Topology) -> TransformerBlockSubmodules:
    if config.transformer_impl == "transformer_engine":
        spec = get_gpt_layer_with_transformer_engine_spec(qk_layernorm=config.qk_layernorm)
    else:
        spec = _local_layer_spec(config)
    spec.submodules.self_attention.submodules.core_attention = layers.FlatAttention
    count = get_num_layers_to_build(config, pp_rank=topology.pp.rank)
    return TransformerBlockSubmodules(layer_specs=[spec] * count, layer_norm=layers.RMSNorm)


def _local_layer_spec(config: TransformerConfig) -> Any:
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    layer = spec.submodules
    attention = layer.self_attention.submodules
    # megatron-core 0.16 describes the MLP by a ModuleSpec, and later releases by a partial.
    mlp = (
        layer.mlp.submodules
        if hasattr(layer.mlp, "submodules")
        else layer.mlp.keywords["submodules"]
    )
    layer.input_layernorm = layer.pre_mlp_layernorm = layers.RMSNorm
    attention.linear_qkv = mlp.linear_fc1 = layers.ColumnLinear
    attention.linear_proj = mlp.linear_fc2 = layers.RowLinear
    mlp.activation_func = layers.SwiGLU
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = layers.RMSNorm
    return spec
