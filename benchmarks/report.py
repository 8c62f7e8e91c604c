"""The time and the size of the report of a long run, which is made up for the purpose."""

import argparse
import json
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

GROUPS, GROUP_SIZE, METRICS = 2, 8, 45
_WORDS = (
    "so the sum is \\frac{a}{b} and if x < 12 then we get 3.5 ≤ y . Wait , let me check that "
    'again :\n\n "because" <think> \\boxed{42} therefore substitute equation'
)


def step_metrics(step: int, steps: int, rng: random.Random) -> dict[str, float]:
    learned = 1 - math.exp(-4 * step / steps)
    phases = {
        "sync_weight": rng.gauss(1.5, 0.1),
        "rollout": rng.gauss(25 + 20 * learned, 3),
        "reward": rng.uniform(0.5, 2),
        "train": rng.gauss(12 + 6 * learned, 1),
        "save_checkpoint": 40.0 * (step % 500 == 0),
        "eval": 60.0 * (step % 100 == 0),
    }
    metrics = {
        "rollout/reward/mean": rng.gauss(0.2 + 0.55 * learned, 0.04),
        "rollout/response_length/mean": rng.gauss(600 + 700 * learned, 50),
        "rollout/truncated_ratio": rng.betavariate(2, 40 - 20 * learned),
        "actor/entropy": rng.gauss(0.9 - 0.6 * learned, 0.02),
        "actor/grad_norm": rng.lognormvariate(-1.5, 0.3),
        "actor/rollout_logprob_diff": rng.gauss(0.012, 0.001),
        "actor/lr": 1e-6 * min(1, 20 * step / steps),
        "time/step": sum(phases.values()) + 0.4,
        **{f"time/{phase}": seconds for phase, seconds in phases.items()},
    }
    metrics |= {f"rollout/rewards/r{n}/mean": rng.random() for n in range(METRICS - len(metrics))}
    if phases["eval"]:
        metrics["eval/math/reward/mean@4"] = rng.gauss(0.15 + 0.5 * learned, 0.01)
    return metrics


def step_samples(step: int, text: str, rng: random.Random) -> list[dict[str, object]]:
    """A response has 3,600 characters on average, and a few have five times as many."""

    def passage(length: int) -> str:
        start = rng.randrange(len(text) - length)
        return text[start : start + length]

    prompts = [[{"role": "user", "content": passage(400)}] for _ in range(GROUPS)]
    lengths = [min(int(rng.lognormvariate(8, 0.6)), 20_000) for _ in range(GROUPS * GROUP_SIZE)]
    rewards = [rng.randrange(2) for _ in lengths]
    return [
        {
            "step": step,
            "version": 1,
            "group": step * GROUPS + place // GROUP_SIZE,
            "index": step * len(lengths) + place,
            "prompt": prompts[place // GROUP_SIZE],
            "label": "42",
            "response": passage(length),
            "reward": float(reward),
            "advantage": 2 * reward - 1.0,
            "finish_reason": "stop" if length < 20_000 else "length",
            "response_tokens": length // 4,
            "conversations": None,
            "failure": None,
        }
        for place, (length, reward) in enumerate(zip(lengths, rewards, strict=True))
    ]


def write_run(folder: Path, steps: int, sample_interval: int = 1, seed: int = 0) -> Path:
    rng = random.Random(seed)
    text = " ".join(rng.choices(_WORDS.split(" "), k=100_000))
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(f"train-iters: {steps}\nseed: {seed}\n")
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            print(json.dumps({"step": step, **step_metrics(step, steps, rng)}), file=file)
    with (folder / "samples.jsonl").open("w", encoding="utf-8") as file:
        for step in range(sample_interval, steps + 1, sample_interval):
            for sample in step_samples(step, text, rng):
                print(json.dumps(sample, ensure_ascii=False), file=file)
    return folder


def time_command(run: Path, page: Path) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "megatron_rl", "report", str(run), "-o", str(page)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run, page = write_run(Path(scratch, "run"), args.steps), Path(scratch, "report.html")
        seconds = median(time_command(run, page) for _ in range(args.rounds))
        samples, size = (run / "samples.jsonl").stat().st_size, page.stat().st_size
    memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print("| Steps | samples.jsonl, MB | Page, MB | Time, s | Peak memory, MB |")
    print("|---|---|---|---|---|")
    print(
        f"| {args.steps:,} | {samples / 1e6:.0f} | {size / 1e6:.1f} | {seconds:.1f} | "
        f"{memory / 1e6:.0f} |"
    )


if __name__ == "__main__":
    main()
