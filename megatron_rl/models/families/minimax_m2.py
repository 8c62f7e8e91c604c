"""MiniMax-M2: Mixtral's experts under a sigmoid router, and one norm over all heads' queries."""

from dataclasses import replace
from typing import Any

from megatron_rl.models.families.mixtral import experts
from megatron_rl.models.family import Family, attention, check_unread, partial_rope
from megatron_rl.models.layer_specs import Layer


def layer(config: Any, number: int) -> Layer:
    check_unread(
        config,
        scoring_func="sigmoid",
        use_routing_bias=True,
        use_qk_norm=True,
        qk_norm_type="per_layer",
        shared_intermediate_size=0,
        sliding_window=None,
    )
    mixer = attention(config, rope_share=partial_rope(config), qk_norm=True, norm_spans_heads=True)
    return Layer(mixer, replace(experts(config), sigmoid=True, router_holds_bias=False))


FAMILY = Family(model_types=("minimax_m2",), architectures=("MiniMaxM2ForCausalLM",), layer=layer)
