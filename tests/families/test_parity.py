"""Every family in every layout, against transformers in one process.

Replicas get unequal numbers of prompts, tokens and micro-batches, and at times none. Prompts are
shared, and longer than any window.
"""

import pytest
import torch

from tests.support import reference
from tests.support.marks import slow
from tests.support.parity import CHECKS, observed, responses
from tests.support.runs import read_weights
from tests.support.tiny import DENSE, FAMILIES, MIXTURES

pytestmark = pytest.mark.megatron

CASES = [
    *((f, layout) for f in FAMILIES for layout in ("one", "tp2", "pp2", "dp2", "tp2_pp2")),
    *((f, layout) for f in DENSE for layout in ("tp2_dp2", "pp2_dp2")),
    *((f, layout) for f in MIXTURES for layout in ("ep2", "tp2_ep2", "pp2_ep2", "tp2_dp2_ep2")),
]
FURTHER_QUICK = [("llama", "dp2"), ("qwen2", "pp2"), ("qwen3_yarn", "tp2"), ("qwen3_5", "tp2")]
FURTHER_QUICK += [("gpt_oss", "ep2"), ("qwen3_moe", "tp2_ep2"), ("qwen3", "tp2_pp2")]
FURTHER_QUICK += [("minimax_m2", "tp2")]
FURTHER_PRETENDED = [("llama", "dp2"), ("qwen3", "tp2_pp2"), ("qwen3_5", "tp2"), ("mixtral", "pp2")]
FURTHER_PRETENDED += [("gpt_oss", "ep2"), ("deepseek_v3", "tp2_ep2")]


def is_quick(case):
    return case[1] == "one" or case in FURTHER_QUICK


def is_pretended(family, layout, **_):
    """The pretend GPU has time for each family on one rank, and for each way to split one."""
    return layout == "one" or (family, layout) in FURTHER_PRETENDED


@pytest.mark.parametrize(("family", "layout"), [c if is_quick(c) else slow(*c) for c in CASES])
@pytest.mark.pretend(kernels=False, only=is_pretended)
def test_agrees_with_transformers(tiny, family, layout, device):
    seen, model = observed(tiny(family), layout, device), reference.load(tiny(family))
    for check in CHECKS:
        check(seen, model)
    sampled = responses(seen["sampled"])
    assert sampled == responses(observed(tiny(family), "one", "cpu")["sampled"])
    assert responses(seen["alone"]) == sampled[7:8]
    assert len(set(sampled)) > 15, "members of a group must draw different streams"
    assert reference.largest_difference(seen["weights"], read_weights(tiny(family))) == 0


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, "one") for family in ("llama", "qwen3_5", "deepseek_v3", "gpt_oss")),
        *(slow(family, "tp2_pp2") for family in FAMILIES),
    ],
)
def test_torch_references_give_the_same(tiny, family, layout):
    seen = observed(tiny(family), layout, "cpu", kernels=False)
    for check in CHECKS:
        check(seen, reference.load(tiny(family)))
    assert responses(seen["sampled"]) == responses(observed(tiny(family), "one", "cpu")["sampled"])


def swap_gate_and_up(model):
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight


def turn_both_kinds_of_layer_alike(model):
    rope = model.model.rotary_emb
    rope.sliding_attention_inv_freq.copy_(rope.full_attention_inv_freq)


def turn_the_whole_of_a_wide_head(model):
    model.model.rotary_emb.full_attention_inv_freq.copy_(1000.0 ** -(torch.arange(16) / 16))


def swap_the_norms_before_the_branches(model):
    layer = model.model.layers[1]
    dense, routed = layer.pre_feedforward_layernorm, layer.pre_feedforward_layernorm_2
    dense.weight, routed.weight = routed.weight, dense.weight


def normalise_each_head(model):
    def forward(x):
        heads = x.unflatten(-1, (-1, model.config.head_dim))
        return torch.rms_norm(heads, heads.shape[-1:]).flatten(-2) * norm.weight

    norm = model.model.layers[0].self_attn.q_norm
    norm.forward = forward


def setting(path, value):
    """Returns a fault that sets one attribute under `model.model`."""
    owner, _, name = path.rpartition(".")
    return lambda model: setattr(model.model.get_submodule(owner), name, value)


def zeroing(name):
    return lambda model: model.model.state_dict()[name].zero_()


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("llama", swap_gate_and_up),
        ("mistral", lambda model: setattr(model.config, "sliding_window", 20)),
        ("qwen3_yarn", setting("rotary_emb.attention_scaling", 1.0)),
        ("smollm3", setting("layers.1.self_attn.use_rope", True)),
        ("glm4_moe", zeroing("layers.1.mlp.gate.e_score_correction_bias")),
        ("glm4_moe", setting("layers.1.mlp.gate.topk_group", 3)),
        ("deepseek_v3", setting("layers.0.self_attn.scaling", 32**-0.5)),
        ("qwen3_5", zeroing("layers.0.linear_attn.A_log")),
        ("qwen3_next", zeroing("layers.0.mlp.shared_expert_gate.weight")),
        ("gemma3", setting("layers.0.self_attn.scaling", 16**-0.5)),
        ("gemma3", setting("layers.1.mlp.act_fn", torch.nn.SiLU())),
        ("gemma3", setting("embed_tokens.embed_scale", torch.tensor(7.0))),
        ("gemma3", zeroing("layers.1.post_feedforward_layernorm.weight")),
        ("gemma3", turn_both_kinds_of_layer_alike),
        ("gemma4", lambda model: setattr(model.config, "final_logit_softcapping", None)),
        ("gemma4", setting("layers.0.self_attn.scaling", 16**-0.5)),
        ("gemma4", setting("layers.1.self_attn.v_norm", torch.nn.Identity())),
        ("gemma4", setting("layers.0.layer_scalar", torch.ones(1))),
        ("gemma4", turn_the_whole_of_a_wide_head),
        ("gemma4_moe", setting("layers.0.experts.act_fn", torch.nn.SiLU())),
        ("gemma4_moe", setting("layers.0.router.scalar_root_size", 1.0)),
        ("gemma4_moe", lambda model: model.model.layers[0].router.per_expert_scale.abs_()),
        ("gemma4_moe", swap_the_norms_before_the_branches),
        ("glm4_moe_lite", setting("layers.1.mlp.gate.routed_scaling_factor", 1.0)),
        ("minimax_m2", zeroing("layers.0.mlp.e_score_correction_bias")),
        ("minimax_m2", normalise_each_head),
        ("gpt_oss", zeroing("layers.0.self_attn.sinks")),
        ("gpt_oss", setting("layers.0.mlp.experts.limit", 7.0)),
    ],
)
def test_each_check_notices_a_part_that_differs(tiny, family, fault):
    """So each of these parts matters in the tiny models."""
    model = reference.load(tiny(family))
    with torch.no_grad():
        fault(model)
    for check in CHECKS:
        # A small fault need not change which token is the likeliest.
        if check.__name__ != "check_greedy" or fault is swap_gate_and_up:
            with pytest.raises(AssertionError):
                check(observed(tiny(family), "one", "cpu"), model)
