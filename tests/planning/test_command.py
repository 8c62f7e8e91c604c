"""`megatron-rl plan` as a user meets it, and the same estimate at a run's start."""

import re
import sys

import pytest
import torch

from megatron_rl.config.checks import checked
from megatron_rl.config.flags import parse_flags
from megatron_rl.estimate import lengths
from megatron_rl.estimate.parts import share_of_this_machine
from megatron_rl.planning.planner import make_plan
from megatron_rl.run import facts
from tests.support.backend import TP
from tests.support.marks import slow
from tests.support.processes import run
from tests.support.rows import write_rows

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARITHMETIC = ["--prompt-data=builtin:arithmetic", "--train-iters=1", "--fp32"]


def test_help_lists_its_own_flags_without_importing_torch():
    done = run(sys.executable, "-X", "importtime", "-m", "megatron_rl", "plan", "--help")
    assert done.returncode == 0 and " torch\n" not in done.stderr
    assert all(f"--{name}" in done.stdout for name in ("world-size", "response-lengths", "json"))


@pytest.mark.slow
def test_planning_does_not_import_megatron(published):
    flags = ["--hf-checkpoint", published(SMOL), "--world-size=1"]
    done = run(sys.executable, "-X", "importtime", "-m", "megatron_rl", "plan", *flags)
    assert done.returncode == 0 and " torch\n" in done.stderr and " megatron\n" not in done.stderr


@pytest.mark.parametrize(
    ("given", "causes"),
    [
        ([], ["--world-size"]),
        (["--world-size=0"], ["--world-size: expected"]),
        (["--world-size=1", "--gpu-memory-gb=nan"], ["--gpu-memory-gb: expected"]),
        (["--world-size=1", "--device=cpu", "--gpu-memory-gb=8"], ["is for --device cuda"]),
        (["--world-size=1", "--device=cpu", "--gpu=h200"], ["--gpu is for --device cuda"]),
        (["--world-size=1", "--gpu=T4"], ["--gpu", "H100"]),
        (["--world-size=1", "--peak-tflops=100"], ["--memory-gb-per-s need each other"]),
        (["--world-size=1", "--response-lengths=0"], ["--response-lengths: expected"]),
        (["--world-size=1", "--response-lengths=nan"], ["--response-lengths: expected"]),
        (["--world-size=1", "--response-lengths="], ["--response-lengths: expected"]),
        (["--world-size=1", "--response-lengths=4k"], ["folder or a median: 4k does not exist"]),
        (["--world-size=1", "--response-lengths=9", "--train-backend=hf"], ["has no use"]),
        (["--world-size=2", TP, 2, "--no-such-flag"], ["9 attention heads", "--no-such-flag"]),
        (["--world-size=1", "--profile", "--profile-ranks=1"], ["below the world size of 1"]),
        (["--world-size=1", "--reward-model=./absent"], ["--reward-model: ./absent"]),
    ],
)
def test_refused_input_exits_with_2_and_prints_no_json(call, published, given, causes):
    status, out, err = call("--hf-checkpoint", published(SMOL), "--json", *given)
    assert (status, out) == (2, "") and all(cause in err for cause in causes), err


def test_the_text_has_the_layouts_the_parts_and_what_to_try(call, published):
    status, out, _ = call("--hf-checkpoint", published("Qwen/Qwen3-8B"), TP, 2, "--world-size=4")
    assert status == 1
    assert re.search(r"trainer: +TP 2 x PP 1 x DP 2 on 4 ranks", out)
    assert re.search(r"weights +7.63 +7.63\n", out) and re.search(r"KV cache +- +\d", out)
    assert re.search(r"fits: +no: the peak is .*\ntry: .*\nor: +--use-distributed-optimizer", out)


def test_files_that_only_the_cluster_has_get_a_note(qwen, tmp_path):
    absent = ["--ref-load", tmp_path / "reference", "--chat-template", tmp_path / "t.jinja"]
    found = qwen(TP, 4, "--grpo-kl-beta=0.1", *absent)
    memory = found["roles"]["trainer"]["memory_gb"]
    assert memory["reference"] == pytest.approx(memory["weights"])
    assert sum("is not on this machine" in note for note in found["notes"]) == 2


def test_it_runs_no_code_of_the_users_and_writes_nothing(plan, published, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "code.py").write_text("open('ran', 'w')")
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "label": "b"}])
    flags = ["--hf-checkpoint", published(SMOL), "--world-size=1", "--prompt-data=rows.jsonl"]
    flags += ["--custom-rm-path=code.py:f", "--custom-loss-function-path=code.py:f", "--save=out"]
    assert plan(*flags)["fits"] and plan(*flags, "--tools=code.py:f")["fits"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["code.py", "rows.jsonl"]


def test_it_says_where_the_prompts_length_comes_from(plan, published, tmp_path, monkeypatch):
    def basis(*flags):
        found = plan("--hf-checkpoint", published(SMOL), "--world-size=1", "--prompt-data", *flags)
        return found["assumptions"][0]

    rows = [{"prompt": "c" * count, "label": "1"} for count in (5, 294, 7)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    assert "300 tokens (the longest in the data)" in basis(path)  # The template adds six.
    assert "300 tokens" in basis(tmp_path) and "300 tokens" in basis(tmp_path / "*.jsonl")
    assert "13 tokens" in basis(path, "--rollout-max-prompt-len=100")
    assert "1,024 tokens (assumed, as the data is not here" in basis("hf:some/set")
    assert "100 tokens (from --rollout-max" in basis("absent.csv", "--rollout-max-prompt-len=100")
    monkeypatch.setattr(lengths, "_MOST_PROMPT_BYTES", 100)
    assert "assumed, as the data is too large" in basis(path)


def start_up_facts(flags):
    config, _ = checked(parse_flags(list(map(str, flags))))
    return list(facts.describe_start(make_plan(config, 1), 1, torch.device("cpu")))


@pytest.mark.parametrize(
    "more",
    [[], ["--train-backend=hf"], slow(["--expert-data=builtin:arithmetic", "--grpo-kl-beta=1"])],
)
def test_train_prints_the_same_numbers(plan, published, more):
    flags = ["--hf-checkpoint", published(SMOL), *ARITHMETIC, *more]
    line = dict(start_up_facts(flags))["memory"]
    found = plan(*flags, "--world-size=1", "--device=cpu")
    printed = re.findall(r"([\d.]+) GB \((.*?)\) while", line)
    for (whole, items), role in zip(printed, found["roles"].values(), strict=True):
        sizes = sorted(f"{size:.2f}" for size in role["memory_gb"].values() if size)
        assert (whole, sorted(re.findall(r"[\d.]+", items))) == (f"{role['peak_gb']:.2f}", sizes)


def test_a_run_that_exceeds_its_device_gets_a_note(published, monkeypatch):
    def notes():
        found = start_up_facts(["--hf-checkpoint", published(SMOL), *ARITHMETIC, *short])
        return [text for name, text in found if name == "note" and "out of memory" in text]

    short = ["--rollout-max-response-len=4", "--grpo-prompts-per-step=1"]
    assert not notes()
    monkeypatch.setattr(facts, "hardware_of", lambda _: share_of_this_machine(10_000))
    assert "megatron-rl plan" in notes()[0]
