"""Mixtral: Mistral's attention, with experts in every layer."""

from typing import Any

from megatron_rl.models.family import Family, UnsupportedError, attention
from megatron_rl.models.layer_specs import Experts, Layer


def experts(config: Any) -> Experts:
    if config.router_jitter_noise:
        raise UnsupportedError("its router_jitter_noise is not 0; set it to 0 in config.json")
    return Experts(
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        ffn_size=config.intermediate_size,
        block="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )


def layer(config: Any, number: int) -> Layer:
    return Layer(attention(config, window=config.sliding_window), experts(config))


FAMILY = Family(model_types=("mixtral",), architectures=("MixtralForCausalLM",), layer=layer)
