"""The launch scripts, the recipes and the example, as users run them."""

import os
import re
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.checkpoints import differing_state, iteration, timeless_metrics
from tests.support.paths import ROOT
from tests.support.processes import BIN, ON_CPU, run
from tests.support.ranks import free_port
from tests.support.runs import train

ENV = ON_CPU | {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}

# Blocks in a later step's rewards until the test has killed its rank, the parent of this worker.
REWARD = """
import os, pathlib, psutil, time
def reward(completions, **_):
    run = pathlib.Path(os.environ.get("DOOMED", "/nowhere"))
    if (run / "iter_0000002").exists() and not (run / "victim").exists():
        (run / "victim.new").write_text(str(psutil.Process(os.getppid()).ppid()))
        (run / "victim.new").rename(run / "victim")
        time.sleep(5)
    return [float(len(completion) % 2) for completion in completions]
"""


@pytest.mark.slow
def test_two_nodes_pick_up_after_a_killed_worker(run_flags, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    flags = [flag for flag in run_flags if flag not in ("--rm-type", "exact")]
    flags += ["--custom-rm-path", tmp_path / "reward.py:reward", "--train-iters=5"]
    flags += ["--rollout-num-gpus=1", "--rl-generation-lag=1", "--save-interval=1"]
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    train(*flags, "--save", unbroken, ranks=2)

    env = ENV | {"NNODES": "2", "RDZV_ENDPOINT": f"127.0.0.1:{free_port()}"}
    env |= {"NODE_ADDR": "127.0.0.1", "DOOMED": str(broken)}
    command = [ROOT / "launch/train.sh", 1, "--max-restarts", 2, *flags, "--save", broken]
    with ExitStack() as stack, (tmp_path / "log").open("w") as log:
        nodes = [
            subprocess.Popen(list(map(str, command)), env=env, stdout=log, stderr=log)
            for _ in range(2)
        ]
        for node in nodes:
            stack.callback(node.terminate)
        deadline = time.monotonic() + 300
        while not (broken / "victim").exists():
            assert nodes[0].poll() is None and time.monotonic() < deadline, Path(
                log.name
            ).read_text()
            time.sleep(0.05)
        os.kill(int((broken / "victim").read_text()), signal.SIGKILL)
        statuses = [node.wait(300) for node in nodes]
    output = (tmp_path / "log").read_text()
    assert statuses == [0, 0] and "resume:" in output, output
    assert differing_state(iteration(unbroken, 5), iteration(broken, 5)) == []
    assert timeless_metrics(unbroken) == timeless_metrics(broken)


def stand_in(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def test_the_slurm_script_starts_torchrun_on_the_first_host(tmp_path):
    stand_in(tmp_path, "scontrol", 'printf "gpu07\\ngpu08\\n"')
    stand_in(tmp_path, "srun", 'shift; exec "$@"')
    stand_in(tmp_path, "torchrun", 'printf "%s|" "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" "$@"')
    slurm = {"JOB_NODELIST": "gpu[07-08]", "JOB_NUM_NODES": "2", "JOB_ID": "9", "GPUS_ON_NODE": "8"}
    env = {f"SLURM_{name}": value for name, value in slurm.items()}
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    flags = ["--system-prompt", "two words", "--max-restarts=5"]
    assert run("launch/train.sbatch", *flags, env=env, cwd=ROOT).stdout == (
        "900|--nnodes|2|--rdzv-backend|c10d|--rdzv-endpoint|gpu07:29400|--rdzv-id|9|"
        "--nproc-per-node|8|--max-restarts|5|-m|megatron_rl|train|--system-prompt|two words|"
    )


def test_one_node_gets_time_to_save_after_a_signal(tmp_path):
    stand_in(tmp_path, "torchrun", 'printf "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT"')
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert run("launch/train.sh", 2, env=env, cwd=ROOT).stdout == "900"


@pytest.mark.slow
def test_without_a_gpu_the_gpu_checks_fail():
    assert "sees no GPU" in run(ROOT / "launch/ci_gpu.sh", env=ENV).stderr
    command = [BIN / "pytest", "-m", "gpu", "tests/ops/test_token_match.py", "--require-gpu"]
    done = run(*command, cwd=ROOT)
    assert done.returncode == 1 and "needs a GPU" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_injection_check_passes_on_a_cpu(ranks):
    done = run(ROOT / "launch/ci_inject.sh", ranks, env=ENV)
    assert done.returncode == 0 and done.stdout.count("match 1.000") == 3, done.stderr


@pytest.mark.megatron
@pytest.mark.long
def test_the_example_trains_a_stock_model(tiny):
    folder = tiny("llama", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    launcher = [BIN / "torchrun", "--rdzv-backend=loopback", "--nproc-per-node=2"]
    done = run(*launcher, ROOT / "examples/stock_gpt_model.py", folder, env=ENV)
    assert done.returncode == 0, done.stderr
    # Megatron's own forward pass against the generator's. A step without a sync drifts by 1e-3.
    drifts = [float(drift) for drift in re.findall(r"drift (\S+)", done.stdout)]
    assert len(drifts) == 5 and max(drifts) < 5e-5
