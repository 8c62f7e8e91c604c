"""The reference step under PPO, and under top-p with and without sampling replay."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.contenders import run_megatron_rl
from benchmarks.random_models import write_random_model
from benchmarks.speed import SECONDS, describe_arithmetic, parse_step_arguments
from benchmarks.turns import Contender, take_turns
from benchmarks.workload import MODEL, Workload, spread
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.runtime.device import current_device, describe

TOP_P = "--rollout-top-p=0.95"
# Each pair is a run, and the one that it is compared with.
PAIRS = [
    {"PPO": ["--advantage-estimator=ppo"], "GRPO, training on every sample": []},
    {"Top-p 0.95, replayed": [TOP_P], "Top-p 0.95": [TOP_P, "--no-rollout-sampling-replay"]},
]


def main() -> None:
    args = parse_step_arguments(argparse.ArgumentParser(description=__doc__))
    silence_libraries()
    print(f"On {describe(current_device())}, {describe_arithmetic()}; median (range)\n")
    print("| Run | Step | Beside | Its step | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        model = MODEL if args.gsm8k else write_random_model(Path(scratch, "plain"))
        work = Workload(model, args.gsm8k)
        for pair in PAIRS:
            runs = [Contender(partial(run_megatron_rl, extra_flags=f), work) for f in pair.values()]
            take_turns(runs, args.steps)
            seconds = [run.measured(SECONDS) for run in runs]
            cells = [
                f"{name} | {spread(own, 1)} s" for name, own in zip(pair, seconds, strict=True)
            ]
            print(f"| {' | '.join(cells)} | {median(seconds[0]) / median(seconds[1]):.2f}x |")


if __name__ == "__main__":
    main()
