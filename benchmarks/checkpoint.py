"""Saving and loading a checkpoint, beside a plain write of as many bytes to the same disk."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from statistics import median

from megatron_rl.cli.quiet import silence_libraries


def plain_write(path: Path, size: int) -> None:
    """Flushed to the disk, as a checkpoint is."""
    block = memoryview(os.urandom(2**20) * 16)
    with path.open("wb") as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())


def measure(model: str, root: Path, rounds: int) -> tuple[int, dict[str, list[float]]]:
    from megatron_rl.checkpoint.resume import Checkpoint
    from megatron_rl.checkpoint.store import Store
    from megatron_rl.config.checks import checked
    from megatron_rl.config.flags import parse_flags
    from megatron_rl.planning.planner import make_plan
    from megatron_rl.run.assembly import assemble
    from megatron_rl.run.loop import Loop
    from megatron_rl.run.saver import TRAINER, Saver, TrainerState
    from megatron_rl.runtime.device import claim_device
    from megatron_rl.runtime.job import joined

    flags = [f"--hf-checkpoint={model}", "--prompt-data=builtin:arithmetic", "--train-iters=1"]
    flags += ["--grpo-prompts-per-step=4", "--rollout-max-response-len=24", "--bf16"]
    device, store = claim_device(), Store(root)
    plan = make_plan(checked(parse_flags(flags))[0], world_size=1)
    seconds: dict[str, list[float]] = {"Plain write": [], "Save": [], "Verify and load": []}

    def timed(name: str, action: Callable[..., None], *arguments: object) -> None:
        start = time.perf_counter()
        action(*arguments)
        seconds[name].append(time.perf_counter() - start)

    with joined(device, timedelta(minutes=10)) as job:
        parts = assemble(plan, job)
        loop, trainer = (
            Loop(parts, plan.steps, job.everyone),
            TrainerState(parts.trainer, plan.codec),
        )
        loop.run()
        saver = Saver(store, plan.config.saving, {TRAINER: trainer}, job, identity={}, settings={})

        def load() -> None:
            trainer.load(Checkpoint.open(store.latest(), job.everyone), print)

        for _ in range(rounds):
            loop.state.step += 1
            timed("Save", saver.save, loop.state, {})
            timed("Verify and load", load)
            size = sum(path.stat().st_size for path in store.latest().rglob("*"))
            store.prune(keep=1)
            timed("Plain write", plain_write, root / "plain", size)
            (root / "plain").unlink()
    return size, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    silence_libraries()
    with tempfile.TemporaryDirectory(dir=args.folder) as root:
        size, seconds = measure(args.model, Path(root), args.rounds)
    print(f"{args.model}, {size / 1e9:.2f} GB; median (range) of {args.rounds} rounds\n")
    print("| | Seconds | Against the plain write |\n|---|---|---|")
    for name, values in seconds.items():
        ratio = median(values) / median(seconds["Plain write"])
        spread = f"{min(values):.1f} to {max(values):.1f}"
        print(f"| {name} | {median(values):.1f} ({spread}) | {ratio:.1f}x |")


if __name__ == "__main__":
    main()
