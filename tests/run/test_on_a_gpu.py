"""Whole runs through the GPU's code, with its defaults: bf16, Triton's kernels and graphs."""

import pytest

from megatron_rl import load_rollouts
from tests.support.audits import audit
from tests.support.backend import CP, LAYOUTS
from tests.support.checkpoints import (
    assert_same_run,
    assert_same_training,
    differing_state,
    into,
    iteration,
)
from tests.support.marks import slow
from tests.support.paths import FIXTURES
from tests.support.replays import INJECT, MIN_MATCH
from tests.support.rows import turns, write_rows
from tests.support.runs import export, read_metrics, read_weights, train
from tests.support.stored import FP8, assert_same, in_fp8, restored
from tests.support.tiny import FAMILIES, save_reward_model

pytestmark = [pytest.mark.megatron, pytest.mark.triton, pytest.mark.gpu]

FOR_MEGATRON = ["--transformer-impl=local", "--make-vocab-size-divisible-by=20"]


@pytest.fixture
def flags(tiny, prompt_file):
    """The importance weights let the generator's log-probabilities reach the weights."""
    return [
        *("--hf-checkpoint", tiny("qwen3"), "--prompt-data", prompt_file, "--rm-type=exact"),
        *("--train-iters=2", "--grpo-prompts-per-step=2", "--grpo-group-size=2", "--lr=1e-3"),
        "--rollout-max-response-len=2",
        *("--rl-importance-sampling-truncation-coef=2", "--grpo-entropy-term-weight=0.01"),
        *FOR_MEGATRON,
    ]


def check_resume(flags, folder, ranks=1, **options):
    """A failure to exit, as with a graph that outlives NCCL, fails `train`."""
    unbroken, resumed = folder / "unbroken", folder / "resumed"
    options |= {"ranks": ranks, "device": "cuda"}
    output = train(*flags, *into(unbroken), "--save-interval=1", **options).output
    assert " in bf16" in output and "without the Triton kernels" not in output
    for _ in range(2):
        train(*flags, *into(resumed), "--exit-interval=1", **options)
    assert_same_run(unbroken, resumed, last=2)
    assert all(row["actor/grad_norm"] > 0 for row in read_metrics(resumed))
    assert any(
        "fp32_param" in key for key in differing_state(*(iteration(resumed, n) for n in (1, 2)))
    )


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        slow("qwen3", LAYOUTS["one"]),
        ("qwen3", LAYOUTS["tp2"]),
        slow("mixtral", LAYOUTS["ep2"]),
        *(slow(family, LAYOUTS["one"]) for family in FAMILIES if family != "qwen3"),
        slow("llama", LAYOUTS["pp2"]),
        slow("qwen3", (2, [CP, 2])),
        slow("qwen3", (2, ["--rollout-num-gpus=1", "--rl-generation-lag=1"])),
        slow("qwen3", (1, ["--lora-rank=2"])),
        slow("qwen3", (1, ["--rl-default-top-p=0.9"])),
        slow("qwen3_moe", (2, [*LAYOUTS["ep2"][1], "--lora-rank=2"])),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(map(str, value[1])) or "one",
)
def test_a_run_resumes_to_the_bit_and_exits(flags, tiny, tmp_path, family, layout):
    ranks, more = layout
    check_resume([*flags, "--hf-checkpoint", tiny(family), *more], tmp_path, ranks)


@pytest.mark.slow
def test_with_the_hugging_face_backend(flags, tmp_path):
    check_resume([*flags[: -len(FOR_MEGATRON)], "--train-backend=hf"], tmp_path)


@pytest.mark.slow
def test_with_episodes(flags, talker, tmp_path):
    flags += ["--hf-checkpoint", talker("example"), "--tools", f"{FIXTURES}/episodes.py:TOOLS"]
    flags += ["--max-turns=2", "--rollout-max-response-len=4"]
    check_resume(flags, tmp_path, env={"TOOL_DELAY": "1"})
    assert any(row["rollout/turns/mean"] > 1 for row in read_metrics(tmp_path / "resumed"))


@pytest.mark.slow
def test_with_a_teacher(flags, tiny, tmp_path):
    check_resume([*flags, "--opd-teacher-load", tiny("mixtral")], tmp_path)
    assert all(row["actor/teacher_kl"] for row in read_metrics(tmp_path / "resumed"))


@pytest.mark.slow
def test_with_a_reward_model(flags, tiny, tmp_path):
    scorer = save_reward_model(tiny("qwen3"), tmp_path / "scorer")
    check_resume([*flags, "--reward-model", scorer], tmp_path)
    samples, _ = load_rollouts(tmp_path / "resumed" / "1.pt")
    assert all(sample.reward % 1 for sample in samples)  # The grader alone gives 0 or 1.


@pytest.mark.slow
def test_offloading_a_separate_reference_changes_nothing(flags, tiny, tmp_path):
    flags += ["--ref-load", tiny("llama"), "--grpo-kl-beta=0.1"]
    train(*flags, *into(tmp_path / "kept"), device="cuda")
    train(*flags, *into(tmp_path / "moved"), "--offload-frozen-models", device="cuda")
    assert_same_run(tmp_path / "kept", tmp_path / "moved", last=2)
    assert all(row["actor/kl_loss"] > 0 for row in read_metrics(tmp_path / "moved"))


@pytest.mark.slow
def test_supervised_steps_learn_and_resume_to_the_bit(tiny, tmp_path):
    rows = [{"messages": turns(f"{n}+{n}?", "abc")} for n in range(4)]
    flags = ["--expert-data", write_rows(tmp_path / "shown.jsonl", rows), *FOR_MEGATRON]
    flags += ["--hf-checkpoint", tiny("qwen3"), "--global-batch-size=4", "--train-iters=2"]
    flags += ["--lr=1e-3"]
    train(*flags, "--save", tmp_path / "unbroken", device="cuda")
    for _ in range(2):
        train(*flags, "--save", tmp_path / "resumed", "--exit-interval=1", device="cuda")
    assert_same_training(tmp_path / "unbroken", tmp_path / "resumed", last=2)
    first, second = (row["actor/loss"] for row in read_metrics(tmp_path / "resumed"))
    assert second < first


@pytest.mark.slow
def test_a_run_is_audited_and_exported_on_a_cpu_and_injects_exactly(flags, tmp_path):
    run, flags = tmp_path / "run", [*flags, "--grpo-group-size=6"]  # So that rewards differ.
    train(*flags, "--save", run, "--save-hf", run / "model", "--audit-trail", device="cuda")
    assert audit("updates", run)[0] == 0
    assert export(run, tmp_path / "model")[0] == 0
    assert_same(read_weights(tmp_path / "model"), read_weights(run / "model"))
    flags += [INJECT, run / "audit_rollouts/{rollout_id}.parquet", MIN_MATCH, 1]
    train(*flags, "--inference-dynamic-batching-max-requests=1", device="cuda")


@pytest.mark.slow
def test_quantized_weights_train_as_the_numbers_that_they_mean(flags, tiny, tmp_path):
    stored, meant = in_fp8(read_weights(source := tiny("qwen3_moe")))
    folders = [
        restored(source, tmp_path / "fp8", stored, quantization_config=FP8),
        restored(source, tmp_path / "plain", meant),
    ]
    for folder in folders:
        train(*flags, "--hf-checkpoint", folder, "--save", f"{folder}_run", device="cuda")
    assert_same_training(tmp_path / "fp8_run", tmp_path / "plain_run", last=2)
