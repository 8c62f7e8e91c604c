"""The real entry points, in real processes."""

import json
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
import torch
import yaml

from megatron_rl import load_rollouts
from tests.support import reference
from tests.support.backend import PP, TP
from tests.support.checkpoints import into
from tests.support.paths import ROOT
from tests.support.processes import BIN, ON_CPU, run
from tests.support.runs import read_metrics

TORCHRUN = [BIN / "torchrun", "--rdzv-backend=loopback", "--nproc-per-node=2"]
TORCHRUN += ["-m", "megatron_rl", "train"]


@pytest.mark.megatron
def test_torchrun_trains_without_library_noise(run_flags):
    done = run(*TORCHRUN, *run_flags, PP, 2, env={**ON_CPU, "OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    assert done.stderr == ""
    assert [line.split()[0] for line in done.stdout.splitlines()] == [
        *(
            "model:",
            "layout:",
            "memory:",
            "prompts:",
            "example:",
            "reward:",
            "steps:",
            "note:",
            "step",
            "step",
        ),
    ]


@pytest.mark.long
def test_a_refusal_is_printed_once_under_torchrun(run_flags):
    done = run(*TORCHRUN, *run_flags, TP, 3)
    assert done.returncode != 0
    assert done.stderr.count("does not divide") == 1


@pytest.mark.long
def test_a_terminal_gets_a_progress_bar(run_flags):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    command = [str(word) for word in (BIN / "megatron-rl", "train", *run_flags)]
    with subprocess.Popen(command, stdout=terminal, env=ON_CPU) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 0
    assert any(
        "step 1/2 |" in part and "reward" in part and "left" in part
        for part in shown.decode().split("\r")
    )


@pytest.mark.megatron
@pytest.mark.long
def test_doctor_survives_a_broken_transformer_engine(tmp_path):
    (tmp_path / "transformer_engine.py").write_text("raise OSError('libcudnn.so is missing')")
    done = run(BIN / "megatron-rl", "doctor", env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert done.returncode == 0, done.stdout
    assert (
        "Transformer Engine  not used" in done.stdout and "C++ kernels         used" in done.stdout
    )


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "layout"), [(2, PP), (3, TP)])
def test_generator_and_trainer_agree_on_a_real_model_in_bf16(tmp_path, ranks, layout):
    recipe = ROOT / "launch" / "recipes" / "quickstart.yaml"
    flags = ["--config", recipe, "--bf16", PP, 1, layout, ranks, *into(tmp_path)]
    # Few samples, since a processor without bf16 takes seconds to train on each.
    flags += ["--train-iters=2", "--grpo-prompts-per-step=1", "--grpo-group-size=4"]
    launcher = [*TORCHRUN[:2], f"--nproc-per-node={ranks}", *TORCHRUN[3:]]
    done = run(*launcher, *flags, "--skip-eval-before-train", "--eval-max-response-len=2")
    assert done.returncode == 0, done.stderr
    samples = load_rollouts(tmp_path / "0.pt")[0]
    name = yaml.safe_load(recipe.read_text())["hf-checkpoint"]
    exact, rounded = (
        torch.cat([reference.log_probs(model, sample).detach() for sample in samples])
        for model in (reference.load(name), reference.load(name, torch.bfloat16))
    )
    generated = torch.tensor([value for sample in samples for value in sample.rollout_log_probs])
    # What bf16 costs depends on the processor, so the measure is what it costs transformers here.
    rounding = (rounded - exact).abs().mean()
    assert (generated - exact).abs().mean() < 1.5 * rounding
    for row in read_metrics(tmp_path):  # The generator and the trainer are each about that far off.
        assert row["actor/rollout_logprob_diff"] < 2 * rounding and row["actor/entropy"] > 0


def built_wheel(folder, env):
    built = run(sys.executable, "-m", "build", "-o", folder, ROOT, env=env)
    assert built.returncode == 0, built.stderr
    return next(folder.glob("*.whl"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("origin", "compiler"), [("wheel", "present"), ("wheel", "absent"), ("git", "present")]
)
def test_an_installed_package_works_outside_the_checkout(run_flags, tmp_path, origin, compiler):
    env = ON_CPU | ({"CC": "false", "CXX": "false"} if compiler == "absent" else {})
    package = built_wheel(tmp_path, env) if origin == "wheel" else f"git+{ROOT.as_uri()}"
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package, check=True)
    # Without the site module, the editable install's finder cannot stand in for a missing file.
    env["PYTHONPATH"] = os.pathsep.join([str(site), *(p for p in sys.path if "site-packages" in p)])

    def command(*words):
        done = run(sys.executable, "-S", site / "bin" / "megatron-rl", *words, env=env, cwd=site)
        assert done.returncode == 0 or words == ("doctor",), done.stderr
        return done.stdout

    assert json.loads(command("plan", *run_flags, "--world-size=2", "--json"))["fits"]
    trained = command("train", *run_flags, "--save", tmp_path / "run")
    assert ("without the C++ kernels" in trained) == (compiler == "absent")
    assert ("install a C++ compiler" in command("doctor")) == (compiler == "absent")
    command("report", tmp_path / "run", "-o", tmp_path / "run.html")
    assert "rollout/reward/mean" in (tmp_path / "run.html").read_text(encoding="utf-8")
