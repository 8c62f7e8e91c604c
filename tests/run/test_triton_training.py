"""Whole runs on the GPU's kernels, beside the same runs on the torch references."""

import pytest

from megatron_rl import load_rollouts
from tests.support import reference
from tests.support.backend import LAYOUTS
from tests.support.marks import slow
from tests.support.runs import read_metrics, read_weights, train

pytestmark = [pytest.mark.megatron, pytest.mark.triton]

FILTERS = ["--rl-default-temperature=0.8", "--rl-default-top-p=0.9", "--rl-default-top-k=30"]
REPLAY = ["--use-rollout-routing-replay"]
# The pretend GPU has time for each kind of layer once. The `cpu` cases interpret the same kernels.
PRETENDED = [("qwen3", "one"), ("llama_biased", "tp2"), ("qwen3_5", "one"), ("moonlight", "one")]
PRETENDED += [("gpt_oss", "ep2")]


def run(flags, folder, kernels, ranks, device, prepare=None):
    """SGD, unlike Adam, shows a gradient of the wrong size."""
    train(
        *flags,
        "--rollout-max-response-len=4",
        *("--optimizer=sgd", "--lr=0.1", "--make-vocab-size-divisible-by=20"),
        *("--save", folder, "--save-hf", folder / "model"),
        *("--save-debug-rollout-data", folder / "{rollout_id}.parquet"),
        f"--transformer-impl={'transformer_engine' if device == 'cuda_te' else 'local'}",
        ranks=ranks,
        device=device,
        prepare=prepare,
        env={"MEGATRON_RL_KERNELS": kernels},
    )
    samples = [s for step in range(2) for s in load_rollouts(folder / f"{step}.parquet")[0]]
    return [(s.response_tokens, s.routes) for s in samples], read_weights(folder / "model")


@pytest.mark.parametrize(
    ("family", "layout", "more"),
    [
        slow("qwen3", "one", FILTERS),
        slow("llama_biased", "tp2", ["--sequence-parallel"]),
        slow("mixtral", "one", REPLAY),
        slow("mixtral", "tp2", []),
        # One replica has two groups and the other has one, so each idles or prefills in turn.
        ("qwen3_moe", "ep2", ["--grpo-prompts-per-step=3", "--grpo-group-size=2"]),
        slow("llama", "pp2", []),
        *(slow(family, "one", []) for family in ("mistral", "qwen2", "smollm3", "qwen3_5")),
        slow("qwen3_yarn", "tp2", []),
        slow("glm4_moe", "pp2", REPLAY),
        slow("deepseek_v3", "tp2_ep2", []),
        slow("moonlight", "one", []),
        slow("qwen3_5_moe", "tp2", []),
        slow("qwen3_next", "ep2", ["--grpo-prompts-per-step=3"]),
        slow("gpt_oss", "ep2", REPLAY),
        slow("gemma4_moe", "ep2", [*REPLAY, *FILTERS]),
        slow("qwen3_moe", "tp2_ep2", REPLAY),
        slow("mixtral", "pp2_ep2", ["--grpo-prompts-per-step=3", *REPLAY]),
        slow("mixtral", "tp2_dp2_ep2", ["--inference-dynamic-batching-max-requests=3"]),
    ],
)
@pytest.mark.pretend(only=lambda family, layout, **_: (family, layout) in PRETENDED)
@pytest.mark.long
def test_a_run_samples_the_references_tokens_and_makes_its_update(
    run_flags, tiny, tmp_path, family, layout, more, device
):
    ranks, layout_flags = LAYOUTS[layout]
    flags = [*run_flags, "--hf-checkpoint", tiny(family), *layout_flags, *more]
    tokens, weights = run(flags, tmp_path / "triton", "triton", ranks, device)
    expected_tokens, expected = run(flags, tmp_path / "torch", "0", ranks, "cpu")
    assert tokens == expected_tokens
    assert reference.largest_difference(weights, expected) < 1e-5
    assert reference.largest_difference(expected, read_weights(tiny(family))) > 1e-3
    for row in read_metrics(tmp_path / "triton"):
        assert row["actor/rollout_logprob_diff"] < 1e-5


def spoil_a_kernel():
    from megatron_rl.ops.triton import rowwise

    backward = rowwise.swiglu_backward
    rowwise.swiglu_backward = lambda *inputs: backward(*inputs) * 1.02


@pytest.mark.slow
def test_a_slightly_wrong_kernel_would_show(run_flags, tmp_path):
    _, weights = run(run_flags, tmp_path / "triton", "triton", 1, "cpu", spoil_a_kernel)
    _, expected = run(run_flags, tmp_path / "torch", "0", 1, "cpu")
    assert reference.largest_difference(weights, expected) > 1e-5
