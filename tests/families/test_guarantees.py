"""Every family keeps a run's guarantees: export, resume, the audit, sync, episodes and Triton."""

import json
import shutil
import urllib.request
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from megatron_rl import Episodes, Sample, SamplingParams
from tests.support import batches, reference
from tests.support.audits import audit
from tests.support.backend import CP, EP, GPP, GTP, PP, TP, open_backend
from tests.support.checkpoints import differing_state, iteration
from tests.support.experts import use_megatrons_experts
from tests.support.gradients import FULL_RECOMPUTE, one_gradient
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.runs import export, read_metrics, read_weights, refusal, reward_only_in, train
from tests.support.syncs import check_both_syncs, sync_perturb_sync
from tests.support.tiny import FAMILIES, FROZEN_TENSORS, MIXTURES

pytestmark = pytest.mark.megatron

VIRTUAL = "--num-layers-per-virtual-pipeline-stage=1"
SELECTIVE = "--recompute-activations"


def every_family(*quick):
    return pytest.mark.parametrize("family", [f if f in quick else slow(f) for f in FAMILIES])


def spread_out(family):
    """Returns the flags of a layout on two ranks, which cuts every kind of tensor."""
    return [TP, 2, *[EP, 2] * (family in MIXTURES)]


def assert_same_bits(found, expected):
    assert {n: (t.dtype, t.shape) for n, t in found.items()} == {
        n: (t.dtype, t.shape) for n, t in expected.items()
    }
    assert reference.largest_difference(found, expected) == 0


@every_family("qwen3_next", "gpt_oss")
def test_an_export_after_no_training_equals_the_input(run_flags, tiny, tmp_path, family):
    flags = [*run_flags, "--hf-checkpoint", tiny(family), "--lr=0", "--train-iters=1"]
    train(*flags, *spread_out(family), "--save-hf", tmp_path / "model", ranks=2)
    assert_same_bits(read_weights(tmp_path / "model"), read_weights(tiny(family)))


@every_family("qwen3_moe")
def test_a_run_resumes_to_the_bit_and_into_another_layout(run_flags, tiny, tmp_path, family):
    whole, broken, moved = (tmp_path / name for name in ("whole", "broken", "moved"))
    flags = [*run_flags, "--hf-checkpoint", tiny(family), "--audit-trail"]
    flags += ["--use-rollout-routing-replay"] * (family in MIXTURES)
    first = [*flags, *spread_out(family), "--use-distributed-optimizer"]
    run = partial(train, ranks=2, prepare=partial(reward_only_in, {1, 2}))
    run(*first, "--save", whole, "--save-hf", whole / "model")
    run(*first, "--load", whole, "--ckpt-step=1", "--save", broken)
    assert differing_state(iteration(whole, 2), iteration(broken, 2)) == []
    status, report = audit("updates", whole)
    assert (status, report["useful_steps"]) == (0, [1, 2])
    for row in read_metrics(whole):
        assert row["actor/rollout_logprob_diff"] < 1e-4 and not row.get(
            "actor/routing_disagreement"
        )

    run(*flags, PP, 2, "--load", whole, "--ckpt-step=1", "--save", moved)
    assert differing_state(iteration(whole, 1), iteration(moved, 1), same_layout=False) == []
    assert audit("compare", iteration(whole, 2), iteration(moved, 2), "--atol=1e-5")[0] == 0
    assert export(whole, tmp_path / "out")[0] == 0
    assert_same_bits(read_weights(tmp_path / "out"), read_weights(whole / "model"))


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("glm4_moe", []),
        slow("qwen3_5", []),
        slow("qwen3_next", ["--use-distributed-optimizer"]),
        slow("qwen3_5_moe", ["--optimizer-cpu-offload", "--optimizer-offload-fraction=0.5"]),
        slow("deepseek_v3", []),
        slow("gpt_oss", []),
        slow("gemma4_moe", []),
    ],
)
@pytest.mark.long
def test_in_bf16_all_but_a_routers_bias_trains_and_resumes(run_flags, tiny, tmp_path, family, more):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    flags = [*run_flags[:-1], "--bf16", "--hf-checkpoint", tiny(family), "--lr=0.03", *more]
    flags += [PP, 2, GPP, 1, GTP, 2, "--check-weight-update-equal", "--audit-trail"]
    flags += ["--use-rollout-routing-replay"] * (family in MIXTURES)  # Rounding flips some routes.
    run = partial(train, *flags, ranks=2, prepare=partial(reward_only_in, {1, 2}))
    run("--save", whole, "--save-hf", whole / "model")
    run("--load", whole, "--ckpt-step=1", "--save", broken)
    assert differing_state(iteration(whole, 2), iteration(broken, 2)) == []
    assert audit("updates", whole)[0] == 0
    assert all(row["actor/rollout_logprob_diff"] < 0.05 for row in read_metrics(whole))

    before, after = read_weights(tiny(family)), read_weights(whole / "model")
    unmoved = {n for n in before if torch.equal(after[n], before[n].to(after[n].dtype))}
    frozen = {name for name in before if name.endswith(FROZEN_TENSORS)}
    assert {n for n in unmoved if ".experts." not in n} == frozen  # An expert may get no token.
    assert all(after[name].dtype == torch.float32 for name in frozen if "bias" in name)


@pytest.mark.parametrize("wide", [("A_log", "linear_attn.norm.weight"), slow(())], ids=len)
def test_a_folder_in_bf16_with_some_tensors_in_fp32_comes_back(run_flags, tiny, tmp_path, wide):
    folder = shutil.copytree(tiny("qwen3_5"), tmp_path / "source")
    stored = {n: t if n.endswith(wide) else t.bfloat16() for n, t in read_weights(folder).items()}
    save_file(stored, folder / "model.safetensors")
    flags = [*run_flags[:-1], "--bf16", "--hf-checkpoint", folder, "--lr=0", "--train-iters=1"]
    train(*flags, "--save-hf", tmp_path / "model")
    assert_same_bits(read_weights(tmp_path / "model"), stored)


@pytest.mark.slow
def test_a_resume_under_another_cap_on_the_logits_is_refused(run_flags, tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma4"), tmp_path / "source")
    flags = [*run_flags, "--hf-checkpoint", folder, "--save", tmp_path / "run"]
    train(*flags, "--train-iters=1")
    config = json.loads((folder / "config.json").read_text()) | {"final_logit_softcapping": 4.0}
    (folder / "config.json").write_text(json.dumps(config))
    assert "cap on the logits" in refusal(*flags)


def gradient_under_a_gpus_fusions(folder):
    from megatron_rl.backends.megatron.model import model_config

    def fusions(model, usual=model_config._fusions, **_):
        needs_a_gpu = {"moe_permute_fusion": False, "gradient_accumulation_fusion": False}
        return usual(model, uses_te=True, on_gpu=True) | needs_a_gpu

    model_config._fusions = fusions
    use_megatrons_experts()  # As under Transformer Engine.
    return one_gradient(folder, [])[1]


@pytest.mark.parametrize(
    "family", ["gpt_oss", slow("glm4_moe"), slow("llama_biased"), slow("gemma4_moe")]
)
def test_megatrons_fused_activations_give_the_gradient(tiny, family):
    expected = reference.gradients(reference.load(tiny(family)), batches.experiences())
    found = on_ranks(1, gradient_under_a_gpus_fusions, tiny(family))
    assert reference.relative_error(found, expected) < 1e-4


@every_family("qwen3_5_moe")
@pytest.mark.pretend(kernels=False)
def test_weights_sync_into_another_layout(tiny, family, device):
    flags = [
        PP,
        2,
        GPP,
        1,
        GTP,
        2,
        *["--rl-inference-expert-model-parallel-size=2"] * (family in MIXTURES),
    ]
    seen = on_ranks(2, sync_perturb_sync, tiny(family), flags, device=device)
    check_both_syncs(tiny(family), seen)


@pytest.mark.parametrize(
    ("family", "changes", "ranks", "flags"),
    [
        ("qwen3_5", {}, 2, [TP, 2, "--sequence-parallel", SELECTIVE]),
        ("gpt_oss", {}, 2, [CP, 2, SELECTIVE]),
        slow("deepseek_v3", {"first_k_dense_replace": 3}, 2, [TP, 2, SELECTIVE]),
        slow("deepseek_v3", {"v_head_dim": 48}, 2, [CP, 2, "--overlap-grad-reduce"]),
        slow("qwen3_next", {}, 2, [EP, 2, *FULL_RECOMPUTE, "--recompute-num-layers=1"]),
        slow("qwen3_5", {}, 2, ["--overlap-grad-reduce"]),
        slow("glm4_moe", {"num_hidden_layers": 4}, 2, [PP, 2, VIRTUAL]),
        slow("glm4_moe", {}, 4, [TP, 4]),
        slow("gpt_oss", {"attention_bias": False}, 4, [TP, 4, EP, 2]),
        slow("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": True}, 2, [EP, 2]),
        slow("minimax_m2", {}, 4, [TP, 4, SELECTIVE]),
        slow("minimax_m2", {}, 2, [CP, 2]),
        slow("gemma3", {}, 2, [TP, 2, "--sequence-parallel", SELECTIVE]),
        slow("gemma3", {}, 2, [CP, 2, *FULL_RECOMPUTE, "--recompute-num-layers=1"]),
        slow(
            "gemma3",
            {"pad_token_id": 5, "tie_word_embeddings": True},
            4,
            [PP, 2, "--overlap-grad-reduce"],
        ),
        slow("gemma4", {}, 2, [TP, 2, "--sequence-parallel", SELECTIVE]),
        slow("gemma4", {"attention_k_eq_v": False}, 2, [CP, 2]),
        slow("gemma4", {"pad_token_id": 5, "tie_word_embeddings": True}, 2, [PP, 2]),
        slow("gemma4_moe", {}, 2, [CP, 2, *FULL_RECOMPUTE, "--recompute-num-layers=1"]),
        slow("gemma4_moe", {"num_global_key_value_heads": 2}, 4, [TP, 4, EP, 2]),
        slow("gemma4_moe", {}, 2, ["--overlap-grad-reduce"]),
        slow("mistral", {}, 3, [CP, 3]),
    ],
)
@pytest.mark.pretend(kernels=False)
def test_further_layouts_give_the_gradient(tiny, family, changes, ranks, flags, device):
    folder = tiny(family, **changes)
    metrics, found = on_ranks(ranks, one_gradient, folder, flags, device=device)
    expected = reference.gradients(reference.load(folder), batches.experiences())
    assert reference.relative_error(found, expected) < 1e-4
    norm = sum(gradient.square().sum() for gradient in expected.values()).sqrt()
    assert metrics["actor/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def ask_twice(base_url, prompt, **_):
    messages = [{"role": "user", "content": prompt}]
    for _ in range(2):
        # With this opening, the tiny template only appends, so both turns are in one segment.
        settings = {"max_tokens": 6, "chat_template_kwargs": {"opening": "a"}}
        body = json.dumps({"messages": messages, **settings}).encode()
        with urllib.request.urlopen(f"{base_url}/chat/completions", body) as response:
            messages.append(json.load(response)["choices"][0]["message"])
        messages.append({"role": "user", "content": "and what then, do you think?"})


def two_turn_episodes(folders):
    episodes, played = Episodes(agent=ask_twice), []
    for folder in folders:
        with open_backend(folder, "--fp32") as (backend, _):
            backend.sync_weights(0)
            rows = [Sample(prompt="what is 12+34?", index=index) for index in range(3)]
            played.append(backend.run_episodes(rows, SamplingParams(max_new_tokens=20), episodes))
    return played


@pytest.mark.slow
def test_a_two_turn_episode_matches_transformers(tiny):
    """They share a process, since an agent's worker takes longer to start than to play."""
    folders = list(map(tiny, FAMILIES))
    for folder, samples in zip(folders, on_ranks(1, two_turn_episodes, folders), strict=True):
        model = reference.load(folder)
        assert any(0 in sample.loss_mask for sample in samples), "no episode had two turns"
        for sample in samples:
            errors = torch.tensor(sample.rollout_log_probs) - reference.log_probs(model, sample)
            assert errors[torch.tensor(sample.loss_mask).bool()].abs().max() < 1e-4, folder.name
