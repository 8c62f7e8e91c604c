"""Split placement: a weight sync beside a raw send, and a step with and without lag."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from benchmarks.workload import MODEL, spread, synchronised_time

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=loopback",
    "--nproc-per-node=2",
]


def measure_sync(model: str, rounds: int) -> None:
    from megatron_rl.cli.quiet import silence_libraries

    silence_libraries()
    from torch.profiler import ProfilerActivity, profile

    from megatron_rl.backends.megatron.backend import build_actor
    from megatron_rl.config.flags import parse_flags
    from megatron_rl.models.codec import Codec
    from megatron_rl.models.source import ModelSource
    from megatron_rl.runtime.device import claim_device
    from megatron_rl.runtime.job import joined

    config, device = parse_flags(["--bf16", "--rollout-num-gpus=1"]), claim_device()
    with joined(device, timedelta(minutes=10), rollout_ranks=1) as job:
        backend = build_actor(config.spec, Codec(ModelSource(model)), 1, job)
        size = job.on_generators(
            lambda: sum(t.nbytes for t in backend.generator_weights.tensors().values())
        )
        raw, group = torch.ones(size, dtype=torch.uint8, device=device), job.devices.group

        def send() -> None:
            if job.trains:
                dist.send(raw, group=group, group_dst=1)
            else:
                dist.irecv(raw, group=group, group_src=0).wait()

        def timed(action: Callable[[], None]) -> float:
            job.everyone.barrier()
            start = synchronised_time()
            action()
            return 1000 * max(job.everyone.concatenate([synchronised_time() - start]))

        pairs = [(timed(send), timed(lambda: backend.sync_weights(0))) for _ in range(rounds + 1)]
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
            backend.sync_weights(0)
        usage = [e.self_cpu_memory_usage + e.self_device_memory_usage for e in seen.events()]
        extra = max(job.everyone.concatenate([sum(size for size in usage if size > 0)]))
        if job.trains:
            sends, syncs = zip(*pairs[1:], strict=True)
            print("| MB | Raw send, ms | Sync, ms | Ratio | Most that a rank allocates, MB |")
            print("|---|---|---|---|---|")
            print(
                f"| {size / 2**20:.0f} | {spread(sends, 0)} | {spread(syncs, 0)} | "
                f"{median(syncs) / median(sends):.2f}x | {extra / 2**20:.1f} |\n"
            )


def measure_steps(model: str, steps: int) -> None:
    print("| Lag | Generator's half, s | Trainer's half, s | Step, s | Against the slower half |")
    print("|---|---|---|---|---|")
    for lag in (0, 1):
        with tempfile.TemporaryDirectory() as folder:
            flags = [f"--hf-checkpoint={model}", "--prompt-data=builtin:arithmetic", "--bf16"]
            flags += ["--grpo-prompts-per-step=4", "--rollout-max-response-len=48"]
            flags += ["--rollout-num-gpus=1", f"--rl-generation-lag={lag}", f"--save={folder}"]
            command = [*TORCHRUN, "-m", "megatron_rl", "train", f"--train-iters={steps + 3}"]
            subprocess.run([*command, *flags], check=True, capture_output=True)
            # Two steps warm up, and the last saves.
            lines = Path(folder, "metrics.jsonl").read_text().splitlines()[2:-1]
        rows = list(map(json.loads, lines))
        generating = [row["time/rollout"] + row["time/reward"] for row in rows]
        training, whole = ([row[f"time/{name}"] for row in rows] for name in ("train", "step"))
        ratios = [step / max(a, b) for step, a, b in zip(whole, generating, training, strict=True)]
        cells = [spread(values, 1) for values in (generating, training, whole)]
        print(f"| {lag} | {' | '.join(cells)} | {spread(ratios, 2)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=15, help="of the sync")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    if dist.is_torchelastic_launched():
        measure_sync(args.model, args.rounds)
        return
    subprocess.run([*TORCHRUN, "-m", "benchmarks.placement", *sys.argv[1:]], check=True)
    measure_steps(args.model, args.steps)


if __name__ == "__main__":
    main()
