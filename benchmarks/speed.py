"""Steps beside TRL's GRPOTrainer, and rollouts beside transformers' generate."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.ceilings import best_bandwidth, best_flops
from benchmarks.contenders import run_generate, run_megatron_rl, run_trl
from benchmarks.random_models import write_random_model
from benchmarks.turns import Contender, take_turns
from benchmarks.workload import MODEL, Workload, native_dtype, spread
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.runtime.device import current_device, describe

SECONDS, RATE = "step_seconds", "tokens_per_second"
rollout_only = partial(run_megatron_rl, extra_flags=["--debug-rollout-only"])


def row(title: str, ours: Contender, peer: Contender, measure: str, about_peer: str) -> str:
    values = [contender.measured(measure) for contender in (ours, peer)]
    gain = median(values[0]) / median(values[1])
    unit, digits, gain = ("s", 1, 1 / gain) if measure == SECONDS else ("tokens/s", 0, gain)
    cells = [f"{spread(figures, digits)} {unit}" for figures in values]
    return f"| {title} | {cells[0]} | {about_peer}: {cells[1]} | {gain:.2f}x |"


def reference_step(work: Workload, args: argparse.Namespace) -> Iterator[str]:
    trl, tried = None, {}
    for size in args.trl_micro_batch:
        candidate = Contender(partial(run_trl, micro_batch=size), work)
        tried[size] = (candidate.step().step_seconds, candidate.peak_gb)
        if size == min(tried, key=tried.get):
            trl, candidate = candidate, trl
        if candidate:
            candidate.stop()
    ours, generate = Contender(run_megatron_rl, work), Contender(run_generate, work)
    ours.step(), generate.step()  # All are then at the same prompts.
    ceilings = []
    for _ in range(args.steps):  # A shared machine's speed varies, so the ceilings take turns too.
        ceilings.append((best_flops(), best_bandwidth()))
        for contender in (ours, trl, generate):
            contender.timings.append(contender.step())
    take_turns([ours, trl, generate], 0)
    best = f"TRL at micro-batch {min(tried, key=tried.get)}"
    yield row("The reference step", ours, trl, SECONDS, best)
    share = ours.peak_gb / trl.peak_gb
    yield f"| Its peak memory | {ours.peak_gb:.1f} GB | {trl.peak_gb:.1f} GB | {share:.0%} |"
    yield row("Its rollout", ours, generate, RATE, "`generate`")
    trials = (f"{size}: {seconds:.1f} s, {peak:.1f} GB" for size, (seconds, peak) in tried.items())
    args.notes += [f"TRL by micro-batch: {'; '.join(trials)}", describe_floor(work, ours, ceilings)]


def long_prompts(work: Workload, args: argparse.Namespace) -> Iterator[str]:
    work, size = replace(work, prompts_per_step=2, prompt_tokens=1000), args.trl_long_micro_batch
    ours, trl = (
        Contender(run_megatron_rl, work),
        Contender(partial(run_trl, micro_batch=size), work),
    )
    take_turns([ours, trl], args.long_steps)
    title = f"A step with prompts of {median(ours.measured('prompt_tokens')) / 2:,.0f} tokens"
    yield row(title, ours, trl, SECONDS, f"TRL at micro-batch {size}")


def varied_lengths(work: Workload, args: argparse.Namespace) -> Iterator[str]:
    model = work.model if work.gsm8k else write_random_model(args.scratch / "varied", 150)
    work = replace(work, model=model, max_new_tokens=512)
    ours, generate = Contender(rollout_only, work), Contender(run_generate, work)
    take_turns([ours, generate], args.long_steps)
    lengths = [length for step in ours.measured("lengths") for length in step]
    yield row(f"Rollout of {spread(lengths, 0)} tokens", ours, generate, RATE, "`generate`")


def families(work: Workload, args: argparse.Namespace) -> Iterator[str]:
    for shape in ("hybrid", "latent"):
        own = replace(work, model=write_random_model(args.scratch / shape, shape=shape), gsm8k=None)
        ours, generate = Contender(rollout_only, own), Contender(run_generate, own)
        take_turns([ours, generate], args.steps)
        yield row(f"Rollout of a small {shape} model", ours, generate, RATE, "`generate`")


def pipeline(work: Workload, args: argparse.Namespace) -> Iterator[str]:
    if torch.cuda.device_count() == 1:
        yield "| Rollout at PP 2 | needs two GPUs | | |"
        return
    # The output layer and the sampler take as long as six layers, so 12 there is an even split.
    flags = ["--debug-rollout-only", "--pipeline-model-parallel-size=2"]
    splits = {
        f"{30 - last} and {last}": Contender(
            partial(
                run_megatron_rl, extra_flags=[*flags, f"--decoder-last-pipeline-num-layers={last}"]
            ),
            work,
            ranks=2,
            threads=1,
        )
        for last in (12, 15)
    }
    one = Contender(rollout_only, work, threads=1)
    take_turns([*splits.values(), one], args.steps)
    for layers, two in splits.items():
        yield row(f"Rollout at PP 2, with {layers} layers", two, one, RATE, "One rank")


def ten_times(work: Workload, args: argparse.Namespace) -> Iterator[str]:
    large = Contender(run_megatron_rl, replace(work, prompts_per_step=10 * work.prompts_per_step))
    small = Contender(run_megatron_rl, work)
    for _ in range(args.long_steps):
        small.timings += [small.step() for _ in range(2)]
        large.timings.append(large.step())
    take_turns([large, small], 0)
    times = [contender.measured(SECONDS) for contender in (large, small)]
    cells = [
        f"{spread(t, 1)} s, {c.peak_gb:.1f} GB" for t, c in zip(times, (large, small), strict=True)
    ]
    ratio = median(times[0]) / median(times[1])
    peer = f"The reference step: {cells[1]}"
    yield f"| Ten times the samples | {cells[0]} | {peer} | {ratio:.1f}x the time |"


def describe_floor(work: Workload, ours: Contender, ceilings: list[tuple[float, float]]) -> str:
    """Matrix products at the best rate, and each decode step no faster than its weights' read."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(work.model))
    layers = sum(parameter.numel() for parameter in model.model.layers.parameters())
    whole = layers + model.lm_head.weight.numel()
    flops, bandwidth = map(median, zip(*ceilings, strict=True))

    prompt, response = (
        median(ours.measured("prompt_tokens")),
        median(map(sum, ours.measured("lengths"))),
    )
    decode = max(
        2 * whole * response / flops,
        work.max_new_tokens * native_dtype().itemsize * whole / bandwidth,
    )
    rollout, training = (
        2 * layers * prompt / flops + decode,
        6 * (layers * prompt + whole * response) / flops,
    )
    rates = ", ".join(f"{rate / 1e9:,.0f}" for rate, _ in ceilings)
    return (
        f"Ceilings: {flops / 1e9:,.0f} GFLOP/s (the median of {rates}), and "
        f"{bandwidth / 1e9:,.0f} GB/s. Floor: "
        f"{rollout + training:.2f} s, of which rollout is {rollout:.2f} s; ours takes "
        f"{median(ours.measured('rollout_seconds')):.2f} s for rollout."
    )


def describe_arithmetic() -> str:
    vectors = (
        "" if torch.cuda.is_available() else f" with {torch.backends.cpu.get_cpu_capability()}"
    )
    return f"in {str(native_dtype()).removeprefix('torch.')}{vectors}"


ROWS = {
    f.__name__: f
    for f in (reference_step, long_prompts, varied_lengths, families, pipeline, ten_times)
}


def parse_step_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds what every benchmark of the reference step takes, and chooses the device."""
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("gsm8k", type=Path, nargs="?", help="GSM8K's train.jsonl")
    source.add_argument("--random-weights", action="store_true", help="downloads nothing")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--steps", type=int, default=3, help="measured, after the warm-up")
    args = parser.parse_args()
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    return args


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--long-steps", type=int, default=2, help="the same, where steps are long")
    parser.add_argument("--trl-micro-batch", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--trl-long-micro-batch", type=int, default=2)
    args = parse_step_arguments(parser)
    silence_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch, args.notes = Path(scratch), []
        model = MODEL if args.gsm8k else write_random_model(args.scratch / "plain")
        print(f"On {describe(current_device())}, {describe_arithmetic()}; median (range)\n")
        print("| Work | megatron_rl | Peer | Gain |\n|---|---|---|---|", flush=True)
        for name in args.rows:
            for line in ROWS[name](Workload(model, args.gsm8k), args):
                print(line, flush=True)
    print("", *args.notes, sep="\n")


if __name__ == "__main__":
    main()
