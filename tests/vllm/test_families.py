"""Each family samples our engine's tokens in vLLM, or is refused."""

import pytest

from tests.support.runs import read_metrics
from tests.support.tiny import FAMILIES, MIXTURES, YARN, save_with_vision_tower
from tests.vllm.runs import RUN, assert_same_samples, native_runs, try_with_vllm, with_vllm

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
HYBRIDS = [family for family, settings in FAMILIES.items() if "linear_key_head_dim" in settings]
LATENT = [family for family, settings in FAMILIES.items() if "kv_lora_rank" in settings]
WITHOUT_ITS_ROPE = [
    "--vllm-engine-kwargs",
    '{"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}',
]


def as_vllm_needs(family):
    """Sizes that its kernels take, and published settings that it takes for granted."""
    changes = {"hidden_size": 64, "head_dim": 16}
    if family in MIXTURES:
        has_own = "moe_intermediate_size" in FAMILIES[family]
        changes["moe_intermediate_size" if has_own else "intermediate_size"] = 32
    if family in LATENT:
        changes |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
        changes |= {"qk_nope_head_dim": 64, "v_head_dim": 64, "rms_norm_eps": 1e-6}
        changes |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "rope_interleave": True}
    if family in HYBRIDS:
        changes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    if family == "gpt_oss":
        changes["swiglu_limit"] = 7.0
        changes["rope_parameters"] = YARN | {"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0}
    if family in ("qwen3_yarn", *LATENT, *HYBRIDS):
        changes["attention_bias"] = False
    return changes


@pytest.fixture
def flags(prompt_file):
    own = ["--prompt-data", prompt_file, *RUN, "--train-iters=2"]
    return lambda model: ["--hf-checkpoint", model, *own]


@pytest.mark.parametrize("family", [f for f in FAMILIES if f not in (*HYBRIDS, "gpt_oss")])
def test_a_family(family, tiny, flags, tmp_path_factory, tmp_path):
    own = flags(tiny(family, **as_vllm_needs(family)))
    with_vllm(tmp_path, *own, *WITHOUT_ITS_ROPE * (family in ("moonlight", "glm4_moe_lite")))
    assert_same_samples(native_runs(tmp_path_factory)(*own), tmp_path, 2)


@pytest.mark.parametrize("family", ["gemma3", "gemma4_moe"])
def test_gemma_beside_its_vision_tower(family, flags, tmp_path_factory, tmp_path):
    sizes = as_vllm_needs(family) | {"tie_word_embeddings": True}
    own = flags(save_with_vision_tower(tmp_path / "model", family, **sizes))
    with_vllm(tmp_path / "run", *own)
    assert_same_samples(native_runs(tmp_path_factory)(*own), tmp_path / "run", 2)


@pytest.mark.parametrize("family", [*HYBRIDS, "with a vision tower"])
def test_a_hybrid_family_in_bf16(family, tiny, flags, tmp_path):
    """vLLM has their layers for a CPU in no other precision."""
    if family in HYBRIDS:
        model = tiny(family, **as_vllm_needs(family))
    else:
        sizes = as_vllm_needs("qwen3_5")
        model = save_with_vision_tower(tmp_path / "model", "qwen3_5", **sizes)
    own = [flag for flag in flags(model) if flag != "--fp32"]
    with_vllm(tmp_path / "run", *own, "--bf16", "--lr=1e-2", "--check-weight-update-equal")
    diffs = [row["actor/fresh_logprob_diff"] for row in read_metrics(tmp_path / "run")]
    assert len(diffs) == 2 and max(diffs) < 0.1  # A flipped route moves few tokens' mean.


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3", {"attention_bias": True}, "no place for model.layers.0.self_attn.o_proj.bias"),
        ("gpt_oss", {}, "so it runs another model"),  # On a CPU, an update misses its experts.
        ("deepseek_v3", {"rope_interleave": False}, "so it runs another model"),
        ("moonlight", {"topk_method": None}, "has no place for layers.1.mlp.gate.e_score"),
    ],
)
def test_a_model_that_vllm_builds_otherwise_is_refused(family, changes, cause, tiny, flags):
    outcome = try_with_vllm(*flags(tiny(family, **as_vllm_needs(family) | changes)))
    assert outcome.statuses != [0] and cause in outcome.output
