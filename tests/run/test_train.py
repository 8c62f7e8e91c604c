"""Whole runs, and what they leave behind."""

import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_rl.models import export
from megatron_rl.rewards.graders import GRADERS, Grader
from tests.support import reference
from tests.support.backend import LAYOUTS, PP, TP
from tests.support.marks import slow
from tests.support.paths import FIXTURES
from tests.support.runs import read_metrics, read_weights, refusal, train
from tests.support.tiny import EOS, EOT, TEMPLATE

pytestmark = pytest.mark.megatron

KEYS = {
    "rollout": "reward/mean reward/min reward/max response_length/mean truncated_ratio "
    "model_version tokens_per_second peak_running preemptions prefill_tokens",
    "perf": "tokens_per_gpu_per_second peak_memory_gb",
    "experience_pipeline": "experience_count filtered_count zero_variance_groups reward_failures "
    "unscored",
    "actor": "loss pg_loss pg_clipfrac ppo_kl kl_loss entropy grad_norm lr rollout_logprob_diff",
    "time": "step rollout reward train sync_weight save_checkpoint eval",
}


def into(folder):
    record = ["--save-debug-rollout-data", folder / "{rollout_id}.pt"]
    return ["--save", folder, "--save-hf", folder / "hf", *record]


def recorded(folder, rollout_id):
    return torch.load(folder / f"{rollout_id}.pt", weights_only=True)


def test_what_a_run_writes(run_flags, prompt_file, tmp_path):
    evaluation = ["--eval-prompt-data", "held", prompt_file, "--n-samples-per-eval-prompt", 3]
    flags = [*run_flags, *evaluation, "--train-iters=3", "--eval-interval=2", *into(tmp_path)]
    outcome = train(*flags, PP, 2, ranks=2)

    rows = read_metrics(tmp_path)
    assert [row["step"] for row in rows] == [0, 1, 2, 3]
    assert [row["rollout/model_version"] for row in rows[1:]] == [0, 1, 2]
    for row in rows[1:]:
        assert {f"{area}/{key}" for area, keys in KEYS.items() for key in keys.split()} <= set(row)
    scores = {f"eval/held/{key}" for key in ("reward/mean@3", "pass@1", "pass@2", "pass@3")}
    assert [scores <= set(row) for row in rows] == [True, False, True, True]

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert set(board.Tags()["scalars"]) == set(rows[-1]) - {"step"}
    for tag in board.Tags()["scalars"]:
        expected = {row["step"]: row[tag] for row in rows if tag in row}
        assert {event.step: event.value for event in board.Scalars(tag)} == pytest.approx(expected)

    second = recorded(tmp_path, 1)
    assert (second["rollout_id"], second["metadata"]["policy_version"]) == (1, 1)
    assert [sample["index"] for sample in second["samples"]] == list(range(8, 16))
    assert [sample["group_index"] for sample in second["samples"]] == [2] * 4 + [3] * 4
    assert sum(s["reward"] for s in second["samples"]) / 8 == rows[2]["rollout/reward/mean"]
    assert all(
        s["metadata"] == {"n": int(s["label"]), "label": s["label"]} for s in second["samples"]
    )

    assert outcome.outputs[1] == ""
    assert "Accuracy on 6 held-out prompts (held)" in outcome.output
    assert not {"\r", "\x1b"} & set(outcome.output) and "arning" not in outcome.output


@pytest.mark.parametrize("layout", ["dp2", slow("tp2"), slow("pp2"), slow("tp2_pp2")])
def test_a_run_ends_the_same_in_any_layout(run_flags, tiny, tmp_path, layout):
    ranks, flags = LAYOUTS[layout]
    settings = [*run_flags, "--train-iters=3", "--grpo-kl-beta=0.1", "--global-batch-size=5"]
    train(*settings, *into(tmp_path / "one"))
    train(*settings, *flags, *into(tmp_path / layout), ranks=ranks)
    one, other = (recorded(tmp_path / name, 2)["samples"] for name in ("one", layout))
    assert [sample["tokens"] for sample in one] == [sample["tokens"] for sample in other]
    weights = read_weights(tmp_path / "one" / "hf")
    assert reference.largest_difference(read_weights(tmp_path / layout / "hf"), weights) < 1e-5
    assert reference.largest_difference(read_weights(tiny("llama")), weights) > 1e-3


def test_the_saved_settings_repeat_the_run_and_evaluation_changes_nothing(
    run_flags, prompt_file, tmp_path
):
    train(*run_flags, *into(tmp_path / "a"))
    evaluation = ["--eval-prompt-data", "held", prompt_file, "--eval-interval=1"]
    train("--config", tmp_path / "a" / "config.yaml", *evaluation, *into(tmp_path / "b"))
    weights = [read_weights(tmp_path / name / "hf") for name in "ab"]
    assert reference.largest_difference(*weights) == 0


def reward_a_digit_first():
    GRADERS["exact"] = Grader("exact", lambda text: text[:1].isdigit())


def test_the_reward_rises(run_flags, tmp_path):
    flags = [
        "--train-iters=25",
        "--grpo-group-size=16",
        "--lr=3e-3",
        "--rollout-max-response-len=2",
    ]
    train(*run_flags, *flags, "--save", tmp_path, prepare=reward_a_digit_first)
    rewards = [row["rollout/reward/mean"] for row in read_metrics(tmp_path)]
    assert rewards[0] < 0.45 and sum(rewards[-3:]) / 3 > 0.8


def test_epochs_and_warm_up_count_steps(run_flags, tmp_path):
    flags = [word for word in run_flags if word != "--train-iters"]
    flags.remove(2)
    flags += [
        "--num-epoch=2",
        "--grpo-prompts-per-step=5",
        "--grpo-iterations=2",
        "--lr-warmup-iters=4",
    ]
    train(*flags, "--save", tmp_path)
    assert [row["actor/lr"] for row in read_metrics(tmp_path)] == pytest.approx([0, 2.5e-4, 5e-4])


def use_small_shards():
    export.SHARD_BYTES = 30_000


@pytest.mark.parametrize(("family", "precision"), [slow("qwen2", "--bf16"), ("mistral", "--fp32")])
def test_transformers_loads_the_export(run_flags, tiny, tmp_path, family, precision):
    flags = [*run_flags[:-1], precision, "--hf-checkpoint", tiny(family), "--lr=0", TP, 2, PP, 2]
    train(*flags, "--save-hf", tmp_path / "{rollout_id}", ranks=4, prepare=use_small_shards)
    folder = tmp_path / "1"
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert model.dtype == (torch.bfloat16 if precision == "--bf16" else torch.float32)
    original = reference.load(tiny(family)).to(model.dtype).state_dict()
    assert reference.largest_difference(model.state_dict(), original) == 0
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert model.generation_config.eos_token_id == [EOS, EOT]
    assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE


def test_an_export_replaces_an_earlier_one_and_nothing_else(run_flags, tmp_path):
    shutil.copy(FIXTURES / "export_v1" / export.MANIFEST, tmp_path)
    for name in (*json.loads((tmp_path / export.MANIFEST).read_text())["files"], "notes.txt"):
        (tmp_path / name).write_text("earlier")
    train(*run_flags, "--save-hf", tmp_path)
    assert [path.name for path in tmp_path.iterdir() if path.read_bytes() == b"earlier"] == [
        "notes.txt"
    ]
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("flag", "name", "cause"),
    [
        ("--save-hf", "", "not an earlier export"),
        ("--save", "metrics.jsonl/run", "is a file"),
        ("--save-debug-rollout-data", "all.pt", "needs {rollout_id}"),
    ],
)
def test_no_output_overwrites_what_is_there(run_flags, tmp_path, flag, name, cause):
    (tmp_path / "metrics.jsonl").write_text("{}\n")
    assert cause in refusal(*run_flags, flag, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}\n"]


def test_an_export_that_would_collide_is_refused_before_training(run_flags, tmp_path):
    flags = [*run_flags, "--save-hf", tmp_path / "out"]
    assert "its own folder" in refusal(*flags, "--tensorboard-dir", tmp_path / "out" / "board")
    train(*flags)
    again = ["--hf-checkpoint", tmp_path / "out", "--save", tmp_path / "run"]
    assert "--hf-checkpoint is in --save-hf" in refusal(*flags, *again)


def test_a_cache_too_small_for_one_sample_is_refused(run_flags):
    flag = "--inference-dynamic-batching-buffer-size-gb"
    assert f"raise {flag}" in refusal(*run_flags, flag, 1e-6)


def test_text_from_the_data_cannot_act_on_the_terminal(run_flags, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "\x1b[2J1", "label": "1"}))
    data = [
        "--prompt-data",
        tmp_path / "rows.jsonl",
        "--eval-prompt-data",
        "x",
        tmp_path / "rows.jsonl",
    ]
    output = train(*run_flags, *data).output
    assert "\\x1b[2J" in output and "\x1b" not in output
