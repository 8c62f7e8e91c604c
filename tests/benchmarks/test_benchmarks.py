"""The measurements that no CI machine can time: counted bytes, and the GPU's report."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.long_batch import LongBatch
from tests.support.paths import ROOT
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.megatron

ON_CPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def traffic_against_the_least(finds_siblings):
    from benchmarks.traffic import count_step
    from megatron_rl.backends.megatron.generate import model_runner
    from megatron_rl.ops.pages import SIBLINGS

    def without_siblings(*arguments, build=model_runner.decode_inputs):
        inputs = build(*arguments)
        inputs[:, SIBLINGS] = 0
        return inputs

    if not finds_siblings:
        model_runner.decode_inputs = without_siblings
    moved, least = count_step(
        "tiny", LongBatch(1, 4, 1024, 384), vocab_size=64, head_dim=64, num_attention_heads=2
    )
    return moved.total() / least


@pytest.mark.triton
@pytest.mark.parametrize(("finds_siblings", "bounds"), [(True, (1, 1.15)), (False, (2, 2.5))])
def test_a_step_reads_its_weights_and_distinct_kv_about_once(finds_siblings, bounds):
    env = {"MEGATRON_RL_KERNELS": "triton"}
    assert bounds[0] < on_ranks(1, traffic_against_the_least, finds_siblings, env=env) < bounds[1]


def rehearse(part):
    report = [ROOT / "launch" / "gpu_report.sh", "--rehearse", part]
    command = [sys.executable, "-m", "tests.support.pretend_gpu", "--exec", *report]
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize(
    ("part", "row"),
    [
        ("decoding", "further rollouts | 0 |"),
        ("rollouts", " and 16 prefilled, in "),
        ("training", "A plain training loop: "),
    ],
)
def test_the_gpus_report_runs_on_the_pretend_one(part, row):
    printed = rehearse(part)
    assert row in printed and "What deterministic mode costs" in printed


@pytest.mark.slow
@pytest.mark.skipif(bool(find_spec("vllm")), reason="vLLM is installed")
def test_the_gpus_report_says_that_it_skips_vllm():
    assert "Skipped, since vLLM is not installed" in rehearse("vllm")


@pytest.mark.parametrize(("part", "status", "cause"), [("runs", 1, "no GPU"), ("x", 2, "no part")])
def test_the_report_says_why_it_cannot_start(part, status, cause):
    env = ON_CPU | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [ROOT / "launch" / "gpu_report.sh", part]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == status and cause in done.stderr
