"""The audit's time and memory, beside reading and hashing the same files."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.workload import spread

COMMAND = [sys.executable, "-m", "megatron_rl"]
HASH = """import hashlib, pathlib, sys
for folder in sys.argv[1:]:
    for path in filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*")):
        hashlib.file_digest(path.open("rb"), "sha256")"""


def measure(command: list[str | Path]) -> tuple[float, float]:
    """Of a whole process: seconds, and peak memory in GB."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--folder", default=".", help="with room for three checkpoints")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as root:
        run, copy = Path(root, "run"), Path(root, "copy")
        flags = [f"--hf-checkpoint={args.model}", "--prompt-data=builtin:arithmetic", "--bf16"]
        flags += ["--train-iters=1", "--grpo-prompts-per-step=4", "--rollout-max-response-len=24"]
        measure([*COMMAND, "train", *flags, "--audit-trail", f"--save={run}"])
        pair = [run / "iter_0000001", shutil.copytree(run / "iter_0000001", copy)]
        os.sync()
        commands = {
            "Read and hash two checkpoints": [sys.executable, "-c", HASH, *pair],
            "`audit compare --json`": [*COMMAND, "audit", "compare", *pair, "--json"],
        }
        rounds = [{name: measure(c) for name, c in commands.items()} for _ in range(args.rounds)]
        results = {name: [found[name] for found in rounds] for name in commands}
        updates = [*COMMAND, "audit", "updates", run, "--json"]
        results["`audit updates --json`, one step"] = [measure(updates)]
        size = sum(path.stat().st_size for path in copy.rglob("*"))
    print(f"{args.model}, {size / 1e9:.1f} GB a checkpoint\n")
    print("| | Seconds | Against hashing | Peak memory, GB |\n|---|---|---|---|")
    floor = median(seconds for seconds, _ in next(iter(results.values())))
    for name, values in results.items():
        seconds, peaks = zip(*values, strict=True)
        print(
            f"| {name} | {spread(seconds, 1)} | {median(seconds) / floor:.1f}x | {max(peaks):.2f} |"
        )


if __name__ == "__main__":
    main()
