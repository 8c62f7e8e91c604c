"""What a family cannot do is refused by name, and pasted flags are checked against the model."""

from dataclasses import replace

import pytest
from transformers import AutoConfig

from megatron_rl import InputError
from megatron_rl.backends.megatron.layout import check_placement
from megatron_rl.config.flags import parse_flags
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.architecture_flags import check_flags
from megatron_rl.models.codec import Codec
from megatron_rl.models.family import known_families
from megatron_rl.models.source import ModelSource
from tests.support.backend import CP, GTP, TP
from tests.support.tiny import EOS, EOT, FAMILIES, SHAPE, build_tokenizer

# TP 3 suits the sliding layer's KV heads, and not the full layer's.
SIX_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 90}


def check(folder, family, changes, flags):
    AutoConfig.for_model(**SHAPE | FAMILIES[family] | changes).save_pretrained(folder)
    model, config = Architecture.of(ModelSource(folder)), parse_flags(list(map(str, flags)))
    check_flags(model, config.megatron)
    check_placement(model, config.layout, config.placement, 24)


@pytest.mark.parametrize(
    ("family", "changes", "flags", "cause"),
    [
        ("qwen3_5", {}, [CP, 2], "cannot go with the model's gated delta layers"),
        ("qwen3_5", {}, [GTP, 4], "4 does not divide the model's 2 key heads in a .*use 1 or 2"),
        ("qwen3_5", {"linear_num_value_heads": 3}, [], "linear_num_key_heads does not divide"),
        ("qwen3_next", {"shared_expert_intermediate_size": 27}, [TP, 2], "27 columns in a shared"),
        ("llama", {"num_attention_heads": 6, "intermediate_size": 90}, [TP, 3], "neither divides"),
        ("glm4_moe", {"norm_topk_prob": False}, [], "norm_topk_prob is false"),
        ("glm4_moe", {"n_group": 5}, [], "from 2 of 5 equal groups"),
        ("deepseek_v3", {"scoring_func": "softmax"}, [], "scoring_func is 'softmax'"),
        ("gemma3", {"final_logit_softcapping": 30.0}, [], "final_logit_softcapping is 30.0"),
        ("gemma3", {"use_bidirectional_attention": True}, [], "use_bidirectional_attention is"),
        ("gemma3", {"hidden_activation": "gelu"}, [], "hidden_activation is 'gelu'"),
        ("gemma3", {}, ["--swiglu"], "which goes without it"),
        ("gemma4", {"hidden_size_per_layer_input": 8}, [], "hidden_size_per_layer_input is 8"),
        ("gemma4", {"num_kv_shared_layers": 1}, [], "num_kv_shared_layers is 1"),
        ("gemma4", {"use_bidirectional_attention": "all"}, [], "bidirectional_attention is 'all'"),
        ("gemma4", {"final_logit_softcapping": 0.0}, [], "final_logit_softcapping is 0.0"),
        ("gemma4", {"per_layer_config": {1: {"rms_norm_eps": 0.1}}}, [], "has rms_norm_eps"),
        ("gemma4", SIX_HEADS, [TP, 3], "neither divides the model's 2 KV heads"),
        ("gemma4_moe", {"hidden_activation": "silu"}, [], "hidden_activation is 'silu'"),
        ("glm4_moe_lite", {"first_k_dense_replace": 0}, [], "disagrees with its mlp_layer_types"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, [], "qk_norm_type is 'per_head'"),
        ("minimax_m2", {"shared_intermediate_size": 8}, [], "shared_intermediate_size is 8"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, [], "swiglu_alpha is 1.0"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, [], "has no window"),
        ("qwen3", {"partial_rotary_factor": 0.5}, [], "partial_rotary_factor of 0.5"),
        ("deepseek_v3", {}, ["--kv-lora-rank=64"], "64 disagrees with the model, which has 32"),
        ("qwen3", {}, ["--kv-lora-rank=64"], "which goes without it"),
        ("glm4_moe", {}, ["--moe-router-score-function=softmax"], "which has sigmoid"),
    ],
)
def test_refused(tmp_path, family, changes, flags, cause):
    with pytest.raises(InputError, match=cause):
        check(tmp_path, family, changes, flags)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("mlp", {"scale": 9.0}),
        ("mlp", {"clamp": 7.0}),
        ("mixer", {"rope_dim": 4}),
        ("mixer", {"kv_heads": 1}),
    ],
)
def test_a_family_whose_layers_differ_is_refused(tmp_path, monkeypatch, part, change):
    family = known_families()["glm4_moe"]

    def layer(config, number):
        usual = family.layer(config, number)
        is_changed = number == 2 or (number == 1 and "clamp" in change)
        return (
            replace(usual, **{part: replace(getattr(usual, part), **change)})
            if is_changed
            else usual
        )

    monkeypatch.setitem(known_families(), "glm4_moe", replace(family, layer=layer))
    with pytest.raises(InputError, match="differ in their"):
        check(tmp_path, "glm4_moe", {}, [])


def test_a_config_beside_a_vision_tower_gives_its_eos_and_its_tied_head(tmp_path):
    text = SHAPE | FAMILIES["qwen3_5"] | {"eos_token_id": EOT, "tie_word_embeddings": False}
    AutoConfig.for_model("qwen3_5", text_config=text, tie_word_embeddings=True).save_pretrained(
        tmp_path
    )
    build_tokenizer().save_pretrained(tmp_path)
    source = ModelSource(tmp_path)
    assert Architecture.of(source).tied and Codec(source).eos_ids == {EOS, EOT}


def test_flags_that_agree_pass(tmp_path):
    flags = """--multi-latent-attention --q-lora-rank 40 --kv-lora-rank 32 --qk-head-dim 16
        --qk-pos-emb-head-dim 16 --v-head-dim 24 --qk-layernorm --rotary-scaling-factor 8
        --mscale 0.7 --mscale-all-dim 1.2 --moe-router-pre-softmax --moe-router-enable-expert-bias
        --moe-router-num-groups 3 --moe-router-group-topk 2 --moe-router-topk-scaling-factor 1.7
        --moe-shared-expert-intermediate-size 40 --moe-router-bias-update-rate 0"""
    check(tmp_path, "deepseek_v3", {}, flags.split())
    with pytest.raises(InputError, match="--mscale-all-dim"):
        check(tmp_path, "deepseek_v3", {}, [*flags.split(), "--mscale-all-dim=1"])
