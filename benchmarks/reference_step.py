"""One GRPO step beside TRL's GRPOTrainer, and its rollout beside transformers' generate.

Each contender has a process of its own, with the same threads and allocator settings. They take
turns step by step, so that a slow spell of the machine falls on all alike.
"""

import argparse
import multiprocessing
import resource
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import torch

from benchmarks.contenders import run_generate, run_megatron_rl, run_trl
from benchmarks.workload import Timing, Workload
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.runtime.device import claim_device, current_device, describe

WARM_UP_STEPS = 2  # The second still takes fresh memory, for the optimizer's state.


class Contender:
    def __init__(self, run: Callable[..., None], work: Workload) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(run, work, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.timings: list[Timing] = []
        self.peak_bytes = 0
        self._receive()

    def step(self) -> None:
        self._pipe.send(None)
        self._receive()

    def stop(self) -> None:
        self._process.terminate()
        self._process.join()

    def measured(self, name: str) -> list[float]:
        values = [getattr(timing, name) for timing in self.timings[WARM_UP_STEPS:]]
        return [value for value in values if value is not None]

    def _receive(self) -> None:
        timing, self.peak_bytes = self._pipe.recv()
        self.timings.append(timing)


def _serve(run: Callable[..., None], work: Workload, pipe: Connection) -> None:
    def report(timing: Timing) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        pipe.send((timing, torch.cuda.max_memory_allocated() if device.type == "cuda" else peak))
        pipe.recv()

    silence_libraries()
    device = claim_device()
    run(work, report)


def _spread(values: list[float], digits: int) -> str:
    if not values:
        return ""
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5, help="measured, after the warm-up")
    parser.add_argument("--trl-micro-batch", type=int, default=8, choices=[1, 2, 4, 8, 16, 32])
    args = parser.parse_args()

    work = Workload(args.model, args.gsm8k, WARM_UP_STEPS + args.steps)
    ours = Contender(run_megatron_rl, work)
    trl = Contender(partial(run_trl, micro_batch=args.trl_micro_batch), work)
    generate = Contender(run_generate, work)
    for _ in range(work.steps - 1):
        for contender in (ours, trl, generate):
            contender.step()
    for contender in (ours, trl, generate):
        contender.stop()

    print(f"{args.model} on {describe(current_device())}; median (range) of {args.steps} steps\n")
    print("| | Step, seconds | Rollout, tokens a second | Peak memory, GB |\n|---|---|---|---|")
    for name, it in {"megatron_rl": ours, "TRL": trl, "`generate`": generate}.items():
        step, rate = it.measured("step_seconds"), it.measured("tokens_per_second")
        print(f"| {name} | {_spread(step, 1)} | {_spread(rate, 0)} | {it.peak_bytes / 1e9:.1f} |")
    step_gain = median(trl.measured("step_seconds")) / median(ours.measured("step_seconds"))
    rates = [median(it.measured("tokens_per_second")) for it in (ours, generate)]
    print(f"\nStep: {step_gain:.1f}x TRL. Rollout: {rates[0] / rates[1]:.1f}x generate.")


if __name__ == "__main__":
    main()
