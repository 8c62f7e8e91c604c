"""Megatron's TransformerConfig, from a model's architecture and a run's settings."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from torch.nn.functional import gelu, silu

from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.config import ModelConfig, ModelSettings
from megatron_rl.config.peer_flags import overrides_for
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import MLP, Attention, GatedDelta, LatentAttention


def transformer_config(model: Architecture, settings: ModelSettings, topology: Topology) -> Any:
    layout = settings.layout
    dtype = torch.bfloat16 if settings.model.bf16 else torch.float32
    uses_te = settings.model.transformer_impl == "transformer_engine"
    clamp = model.experts and model.experts.clamp
    fusions = _fusions(model, uses_te=uses_te, on_gpu=topology.device.type == "cuda")
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=(model.part(MLP) or model.layer_specs[0].mlp).ffn_size,
        **_heads(model),
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_epsilon,
        layernorm_zero_centered_gamma=model.zero_centred_norms,
        gated_linear_unit=True,
        activation_func=quick_gelu if clamp else gelu if model.has_gelu else silu,
        activation_func_clamp_value=clamp,
        glu_linear_offset=1.0 if clamp else 0.0,
        add_bias_linear=model.mlp_bias,
        hetereogenous_dist_checkpoint=not model.has_alike_layers,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=settings.model.bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        perform_initialization=False,
        transformer_impl="transformer_engine" if uses_te else "local",
        tensor_model_parallel_size=topology.tp.size,
        pipeline_model_parallel_size=topology.pp.size,
        context_parallel_size=topology.cp.size,
        sequence_parallel=bool(layout.sequence_parallel or model.experts) and topology.tp.size > 1,
        recompute_granularity=layout.recompute_granularity,
        recompute_method=layout.recompute_method,
        recompute_num_layers=layout.recompute_num_layers,
        recompute_modules=list(layout.recompute_modules or ["core_attn"]),
        variable_seq_lengths=not layout.num_layers_per_virtual_pipeline_stage,
        moe_token_dispatcher_type="alltoall",  # Checked against variable lengths, even if dense.
        calculate_per_token_loss=True,  # Megatron then sums gradients, and rescales nothing.
        **_pipeline(layout.stages(model.layers), topology),
        **fusions | _experts(model, topology) | overrides_for("transformer", settings.megatron),
    )


def _fusions(model: Architecture, *, uses_te: bool, on_gpu: bool) -> dict[str, bool]:
    experts = model.experts
    return {
        # These two work through torch.compile, which a run does not use.
        "bias_activation_fusion": False,
        "bias_dropout_fusion": False,
        # This takes the activation from the layer spec, where GELU has its tanh form. gpt-oss's is
        # left to Megatron.
        "use_te_activation_func": not (experts and experts.clamp),
        # Unfused, Megatron adds up a token's experts in bf16.
        "moe_permute_fusion": uses_te and bool(experts),
        # The output layer is Megatron's own under either impl, and asks for Apex's kernel.
        "gradient_accumulation_fusion": on_gpu
        and bool(find_spec("fused_weight_gradient_mlp_cuda")),
    }


def _heads(model: Architecture) -> dict[str, Any]:
    """Megatron reads these for its own attention. Our other mixers read their specs."""
    if attention := model.part(Attention):
        return {
            "num_attention_heads": attention.heads,
            "num_query_groups": attention.kv_heads,
            "kv_channels": attention.head_dim,
            "qk_layernorm": attention.qk_norm,
            "add_qkv_bias": attention.qkv_bias,
            "attention_output_gate": attention.gated,
        }
    if latent := model.part(LatentAttention):
        return {"num_attention_heads": latent.heads, "kv_channels": latent.value_dim}
    delta = model.part(GatedDelta)
    assert delta
    return {"num_attention_heads": delta.key_heads, "kv_channels": delta.key_dim}


def _experts(model: Architecture, topology: Topology) -> dict[str, Any]:
    if (experts := model.experts) is None:
        return {}
    shared = experts.shared
    return {
        "num_moe_experts": experts.count,
        "moe_ffn_hidden_size": experts.ffn_size,
        "moe_router_topk": experts.top_k,
        "moe_router_pre_softmax": not experts.normalises,
        "moe_router_score_function": "sigmoid" if experts.sigmoid else "softmax",
        "moe_router_topk_scaling_factor": None if experts.scale == 1 else experts.scale,
        "moe_shared_expert_intermediate_size": shared and shared.ffn_size,
        "moe_shared_expert_gate": bool(shared and shared.gate),
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "expert_model_parallel_size": topology.ep.size,
        "expert_tensor_parallel_size": 1,
    }


class _UnequalStages(PipelineParallelLayerLayout):
    """Megatron's class asks `parallel_state` for the rank, which knows only the trainer's."""

    first_layer = 0

    def get_layer_offset(self, *args: Any, **kwargs: Any) -> int:
        return self.first_layer


def _pipeline(stages: list[list[range]], topology: Topology) -> dict[str, Any]:
    if len(stages[0]) > 1:
        # At PP 2, a batch of transfers swaps the two directions. Shapes always go in such a
        # batch, so this pipeline's micro-batches all have one length.
        return {"virtual_pipeline_model_parallel_size": len(stages[0]), "batch_p2p_comm": False}
    parts = [["decoder"] * len(run) for (run,) in stages]
    if len(set(map(len, parts))) == 1:
        return {}
    parts[0].insert(0, "embedding")
    parts[-1].append("loss")
    layout = _UnequalStages(parts, len(stages))
    layout.first_layer = stages[topology.pp.rank][0].start
    return {"pipeline_model_parallel_layout": layout}


def for_inference(config: TransformerConfig, **changes: Any) -> TransformerConfig:
    return replace(
        config,
        recompute_granularity=None,
        recompute_method=None,
        recompute_num_layers=None,
        distribute_saved_activations=False,
        gradient_accumulation_fusion=False,
        **changes,
    )


def decoding_config(
    model: Architecture, settings: ModelSettings, topology: Topology
) -> TransformerConfig:
    """Transformer Engine's layers would take the place of our batch-invariant kernels."""
    local = replace(settings, model=replace(settings.model, transformer_impl="local"))
    return for_inference(transformer_config(model, local, topology), sequence_parallel=False)


def padded_vocab_size(model: Architecture, config: ModelConfig, topology: Topology) -> int:
    return model.padded_vocab_size(config.make_vocab_size_divisible_by * topology.tp.size)
