"""Megatron's GPTModel, with the one flat forward that training, prefill and decode share."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from megatron_rl.backends import towers
from megatron_rl.backends.megatron.model import images, layers
from megatron_rl.backends.megatron.model.attention import GroupedAttention
from megatron_rl.backends.megatron.model.branch_norms import BranchNorms
from megatron_rl.backends.megatron.model.gated_delta import GatedDeltaLayer
from megatron_rl.backends.megatron.model.latent_attention import LatentSelfAttention
from megatron_rl.backends.megatron.model.low_rank import LowRank
from megatron_rl.backends.megatron.model.routing import RouterHook, Routing
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.backends.megatron.parameters import local_parameters, parameter_specs
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import Attention, Experts, GatedDelta, LatentAttention, Layer
from megatron_rl.models.vision.processor import Vision
from megatron_rl.models.vision.tower import Tower
from megatron_rl.ops.invariant_linear import InvariantLinear, is_batch_invariant
from megatron_rl.ops.linear import FrozenLinear, frozen_linear
from megatron_rl.ops.log_probs import VocabShard
from megatron_rl.runtime.device import to_device

_OWN_MIXERS = {LatentAttention: LatentSelfAttention, GatedDelta: GatedDeltaLayer}


class PolicyModel(GPTModel):
    """One stage of the model. Its weights are uninitialised until they are loaded or synced."""

    output_layer: layers.OutputLayer

    def __init__(
        self,
        config: TransformerConfig,
        architecture: Architecture,
        topology: Topology,
        padded_vocab_size: int,
        own_layers: range,
        virtual_stage: int | None = None,
    ) -> None:
        super().__init__(
            config,
            block_spec(config, [architecture.layer_specs[number] for number in own_layers]),
            vocab_size=padded_vocab_size,
            max_sequence_length=architecture.max_positions,
            pre_process=own_layers.start == 0,
            post_process=own_layers.stop == architecture.layers,
            share_embeddings_and_output_weights=architecture.tied,
            position_embedding_type="rope",
            pg_collection=topology.groups,
            vp_stage=virtual_stage,
        )
        self.architecture = architecture
        self.rotary_pos_emb.inv_freq = architecture.rope.frequencies.to(topology.device)
        if local := architecture.local_rope:
            self._local_frequencies = local.frequencies.to(topology.device)
        # transformers rounds it to the model's precision.
        self._embedding_scale = float(
            torch.tensor(architecture.embedding_scale, dtype=config.params_dtype, device="cpu")
        )
        if [layer.layer_number - 1 for layer in self.decoder.layers] != list(own_layers):
            raise RuntimeError(f"Megatron numbers this stage's layers otherwise than {own_layers}")
        self._first_layer = own_layers.start
        for number, layer in zip(own_layers, self.decoder.layers, strict=True):
            _add_norms_and_scale(layer, architecture.layer_specs[number])
        if architecture.experts:
            self._prepare_routers(architecture.experts, topology.device)
        if self.post_process:
            self._add_head(topology)
        self.tower: Tower | None = None  # A frozen one comes with the weights.
        if architecture.vision:
            self._prepare_for_images(architecture.vision, topology.device)
        self._mark_sharded_parameters()
        self._frozen: dict[Any, FrozenLinear | None] = {}
        self.adapter: Adapter | None = None
        self.adapters: list[LowRank] = []  # Its modules on this rank.

    def forward(
        self,
        batch: layers.FlatBatch,
        scoring: layers.Scoring | None = None,
        routing: Routing | None = None,
    ) -> Any:
        """Hidden states [tokens, 1, hidden]; on the last stage, the scores if any are asked for."""
        hidden = self._embed(batch.tokens) if self.pre_process else None
        rope, local = self.architecture.rope, self.architecture.local_rope
        params = layers.FlatSeqParams(
            batch=batch,
            first_layer=self._first_layer,
            routing=routing,
            rotation=_rotation(self._positions(batch), self.rotary_pos_emb.inv_freq, rope.gain),
        )
        if batch.images and hidden is not None:
            tp_rank = self.pg_collection.tp.rank()
            hidden = images.with_features(hidden, batch.images, self.tower, tp_rank, params)
        if local:
            params.local_rotation = _rotation(
                self._positions(batch), self._local_frequencies, local.gain
            )
        hidden = self.decoder(hidden, None, packed_seq_params=params)
        if scoring is None or not self.post_process:
            return hidden
        return self.scores(hidden, scoring)

    def scores(self, hidden: Tensor, scoring: layers.Scoring) -> dict[str, Tensor]:
        """Returns the outputs for the scored tokens, by the names of their columns."""
        return self.output_layer(hidden, self._output_weight, scoring)

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the logits of this rank's shard of the vocabulary, padding included."""
        return self.output_layer(hidden, self._output_weight)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Speeds up inference for as long as the weights stay as they are."""
        kinds = layers.ColumnLinear | layers.RowLinear | layers.WholeLinear
        linears = [module for module in self.modules() if isinstance(module, kinds)]
        for linear in linears:
            weight = self._output_weight if linear.weight is None else linear.weight
            if linear not in self._frozen:  # It lasts, since a recorded step calls it.
                plain = InvariantLinear() if is_batch_invariant() else None
                self._frozen[linear] = frozen_linear(weight) or plain
            if frozen := self._frozen[linear]:
                frozen.prepare(weight)
            linear.frozen = frozen
        try:
            with ExitStack() as stack:
                for adapter in self.adapters:
                    stack.enter_context(adapter.frozen())
                yield
        finally:
            for linear in linears:
                if linear.frozen:
                    linear.frozen.release()
                linear.frozen = None

    def _prepare_for_images(self, vision: Vision, device: torch.device) -> None:
        frequencies = len(self.architecture.rope.frequencies)
        self._rope_axes = images.rope_axes(vision.rope_sections, frequencies).to(device)
        if not self.pre_process:
            return
        for number, layer in enumerate(self.decoder.layers[: vision.deep_layers]):
            images.add_deep_features(layer, number)
        if vision.is_trained:
            self.add_module(towers.MODULE, own := images.TrainedTower(vision, self.config, device))
            self.tower = Tower(vision, lambda: own, changes=True)

    def _positions(self, batch: layers.FlatBatch) -> Tensor:
        """Returns [tokens, 1], or under M-RoPE one for each frequency."""
        if not (batch.images and batch.images.shifts.any()):
            return batch.positions[:, None]
        shifts = to_device(batch.images.shifts, batch.positions.device)
        return batch.positions[:, None] + shifts[:, self._rope_axes]

    def _prepare_routers(self, experts: Experts, device: torch.device) -> None:
        for layer in self.decoder.layers:
            is_dense = layer.layer_number - 1 not in self.architecture.expert_layers
            RouterHook(layer, experts, is_dense=is_dense)
            if is_dense:
                continue
            if experts.sigmoid:
                # Megatron's setting for this bias would also update it after every step.
                del layer.mlp.router.expert_bias
                layer.mlp.router.register_buffer("expert_bias", torch.zeros(experts.count))
            layer.mlp.to(device)  # Megatron makes the router and the shared gate on the host.

    def _embed(self, tokens: Tensor) -> Tensor:
        # With the strides that Megatron leaves, torch would multiply each token by itself.
        hidden = self.embedding(tokens[None], None).squeeze(1).unsqueeze(1)
        padding_id = self.architecture.padding_id
        if len(hidden) < len(tokens):  # Sequence parallelism has left this rank its share.
            tokens = tokens.split(len(hidden))[self.pg_collection.tp.rank()]
        if hasattr(self.embedding, "lora"):
            hidden = self.embedding.lora.added_to_embeddings(hidden, tokens, padding_id)
        if self._embedding_scale != 1:
            hidden = hidden * self._embedding_scale
        if self.adapters and torch.is_grad_enabled():
            # Recompute skips backward for a layer whose input has no gradient.
            return hidden.requires_grad_()
        if padding_id is None or not hidden.requires_grad:
            return hidden
        return torch.where(tokens[:, None, None] == padding_id, hidden.detach(), hidden)

    @property
    def _output_weight(self) -> Tensor:
        weight = self.output_layer.weight
        return self.shared_embedding_or_output_weight() if weight is None else weight

    def _add_head(self, topology: Topology) -> None:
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
        banned = self.architecture.vision.placeholders if self.architecture.vision else ()
        layer.shard = VocabShard(first_id, size, topology.groups.tp, banned=banned)
        layer.cap = self.architecture.logit_cap
        self.output_layer = layer

    def _mark_sharded_parameters(self) -> None:
        """Megatron marks them as it initialises them, and its gradient norm relies on the mark."""
        specs = parameter_specs(self.architecture)
        for name, parameter in local_parameters(self).items():
            axis = specs[name].axis
            if specs[name].is_expert:
                # Each rank's differ from its TP peers' in their tokens, even at EP 1. Megatron
                # 0.16 would then sum their gradients over DP alone.
                parameter.allreduce, parameter.tensor_model_parallel = False, True  # type: ignore[attr-defined]
                # That sum covers TP, over which Megatron would sum a bias's gradient again.
                parameter.sequence_parallel = False  # type: ignore[attr-defined]
            elif axis is not None and not hasattr(parameter, "tensor_model_parallel"):
                set_tensor_model_parallel_attributes(parameter, True, axis, 1)


def _rotation(positions: Tensor, frequencies: Tensor, gain: float) -> tuple[Tensor, Tensor]:
    angles = positions.float() * frequencies
    cos, sin = angles.cos(), angles.sin()
    return (cos, sin) if gain == 1 else (cos * gain, sin * gain)


def _add_norms_and_scale(layer: Any, spec: Layer) -> None:
    """These are hooks, which run in the order in which they are added."""
    if isinstance(spec.mlp, Experts) and spec.mlp.branch_norms:
        BranchNorms(layer.mlp)
    if spec.post_norms:
        layers.add_post_norms(layer)
    if spec.scales_output:
        layers.add_output_scale(layer)


def block_spec(config: TransformerConfig, own: Sequence[Layer]) -> TransformerBlockSubmodules:
    specs = [_layer_spec(config, layer) for layer in own]
    return TransformerBlockSubmodules(layer_specs=specs, layer_norm=layers.RMSNorm)


def _layer_spec(config: TransformerConfig, layer: Layer) -> Any:
    experts = layer.mlp.count if isinstance(layer.mlp, Experts) else None
    if config.transformer_impl == "transformer_engine":
        spec = get_gpt_layer_with_transformer_engine_spec(
            num_experts=experts,
            moe_grouped_gemm=config.moe_grouped_gemm,
            qk_layernorm=config.qk_layernorm,
            use_te_activation_func=config.use_te_activation_func,
        )
    else:
        spec = _local_layer_spec(config, experts)
    parts = spec.submodules
    if isinstance(layer.mlp, Experts) and layer.mlp.branch_norms:
        parts.pre_mlp_layernorm = IdentityOp
    if isinstance(layer.mixer, Attention):
        parts.self_attention.module = GroupedAttention
        parts.self_attention.params["spec"] = layer.mixer
    else:
        parts.self_attention = ModuleSpec(_OWN_MIXERS[type(layer.mixer)], {"spec": layer.mixer})
        parts.input_layernorm = layers.RMSNorm
        parts.sharded_state_dict_keys_map.pop("input_layernorm.", None)
    return spec


def _local_layer_spec(config: TransformerConfig, experts: int | None) -> Any:
    spec = get_gpt_layer_local_spec(num_experts=experts, normalization="RMSNorm")
    layer = spec.submodules
    attention, mlps = layer.self_attention.submodules, [_submodules(layer.mlp)]
    if experts:
        mlps = [_submodules(mlps[0].experts), _submodules(mlps[0].shared_experts)]
        # Transformer Engine fuses no norm into experts, and checkpoints have its names.
        layer.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
    layer.input_layernorm = layer.pre_mlp_layernorm = layers.RMSNorm
    attention.linear_qkv, attention.linear_proj = layers.ColumnLinear, layers.RowLinear
    for mlp in mlps:
        mlp.linear_fc1, mlp.linear_fc2 = layers.ColumnLinear, layers.RowLinear
        mlp.activation_func = layers.GatedActivation
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = layers.RMSNorm
    return spec


def _submodules(spec: Any) -> Any:
    """megatron-core 0.16 describes a module by a ModuleSpec, and later releases by a partial."""
    return spec.submodules if hasattr(spec, "submodules") else spec.keywords["submodules"]
