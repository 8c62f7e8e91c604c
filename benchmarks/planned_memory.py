"""Sets `megatron-rl plan` against the memory that real runs of SmolLM2-135M take on a CPU.

The measured figure is the fullest rank's peak RSS over a whole run, less the RSS of an idle
process that has imported the same modules. It needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODEL = "--hf-checkpoint HuggingFaceTB/SmolLM2-135M-Instruct"
QUICKSTART = f"--config {ROOT}/launch/recipes/quickstart.yaml"
ONE_RANK = f"{QUICKSTART} --pipeline-model-parallel-size 1"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
# Each has its ranks and its flags. DATA stands for a file of long problems with their answers.
SETUPS = {
    "quickstart at PP 2": (2, QUICKSTART),
    "long sequences": (
        1,
        f"{MODEL} --prompt-data DATA --rm-type gsm8k --grpo-prompts-per-step 2 "
        "--grpo-group-size 4 --rollout-max-response-len 128 --entropy-coef 0.001",
    ),
    "LoRA": (1, f"--config {ROOT}/launch/recipes/quickstart-lora.yaml"),
    "supervised, with recompute": (
        1,
        f"{MODEL} --expert-data DATA --global-batch-size 2 {RECOMPUTE}",
    ),
    "DP 2, distributed optimizer, KL": (
        2,
        f"{ONE_RANK} --use-distributed-optimizer --grpo-kl-beta 0.01",
    ),
    "hf backend": (1, f"{ONE_RANK} --train-backend hf --entropy-coef 0.001"),
}
STATUS = """
import pathlib, sys

def status(name):
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split(name)[1].split()[0])
"""
# A rank trains, and then leaves its peak and the names of its modules in a folder.
RANK = f"""{STATUS}
import json, os
from megatron_rl.cli import main

failed = main(["train", *sys.argv[2:]])
found = {{"peak": status("VmHWM:"), "modules": list(sys.modules)}}
pathlib.Path(sys.argv[1], f"rank{{os.environ['RANK']}}.json").write_text(json.dumps(found))
sys.exit(failed)
"""
# Some entries of `sys.modules` are made by other modules, and cannot be imported by name.
IDLE = f"""{STATUS}
import contextlib, importlib, json

names = json.loads(pathlib.Path(sys.argv[1]).read_text())["modules"]
for name in sorted(names, key=lambda name: not name.startswith("megatron_rl")):
    with contextlib.suppress(Exception):
        importlib.import_module(name)
print(status("VmRSS:"))
"""


def write_long_problems(path: Path) -> None:
    """Each is about 1,400 tokens long."""
    with path.open("w") as file:
        for row in range(8):
            days = (f"On day {n}, Mia finds {(n + row) % 9 + 1} shells." for n in range(10, 110))
            question = f"{' '.join(days)} Tell the story of her summer, and count her shells."
            answer = sum((n + row) % 9 + 1 for n in range(10, 110))
            file.write(json.dumps({"question": question, "answer": f"#### {answer}"}) + "\n")


def python(*words: object) -> str:
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def planned_gb(ranks: int, flags: list[str]) -> float:
    own = "--device", "cpu", "--world-size", ranks, "--json"
    return json.loads(python("-m", "megatron_rl", "plan", *flags, *own))["peak_gb"]


def measured_gb(ranks: int, flags: list[str], folder: Path) -> float:
    (script := folder / "rank.py").write_text(RANK)
    launcher = "-m", "torch.distributed.run", "--rdzv-backend=loopback", f"--nproc-per-node={ranks}"
    python(*launcher, script, folder, *flags)
    results = [folder / f"rank{rank}.json" for rank in range(ranks)]
    peak, fullest = max((json.loads(path.read_text())["peak"], path) for path in results)
    return (peak - int(python("-c", IDLE, fullest).split()[-1])) / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=list(SETUPS), default=list(SETUPS))
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    print("| Set-up | Estimate, GB | Measured, GB | Error |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        write_long_problems(data := Path(name, "long.jsonl"))
        for setup in arguments.setups:
            ranks, text = SETUPS[setup]
            flags = [str(data) if word == "DATA" else word for word in text.split()]
            flags += ["--fp32", "--train-iters", str(arguments.steps)]
            planned, measured = planned_gb(ranks, flags), measured_gb(ranks, flags, Path(name))
            error = planned / measured - 1
            print(f"| {setup} | {planned:.2f} | {measured:.2f} | {error:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
