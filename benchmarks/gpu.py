"""One GPU's figures, with random weights, beside its ceilings and without deterministic mode."""

import argparse
import gc
import io
import json
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.ceilings import best_bandwidth, best_flops
from benchmarks.contenders import flags_of, run_megatron_rl, run_plain_loop
from benchmarks.long_batch import LongBatch
from benchmarks.random_models import SHAPES, open_engine, random_generator, write_random_model
from benchmarks.turns import Contender, take_turns
from benchmarks.workload import Workload, native_dtype, spread, synchronised_time
from megatron_rl import SamplingParams, cli
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.engine.sequences import Turn
from megatron_rl.runtime.determinism import arithmetic
from megatron_rl.runtime.device import current_device, describe, release_cached_memory

Row = tuple[str, str, str, str]
ROLLOUT = ("Qwen3-8B", 32, 8, 1024, 512)  # Prompts, samples of each, and the lengths of both.
MODES = ("--deterministic-mode", "--no-deterministic-mode")
MICRO_BATCH = "--max-tokens-per-gpu=8192"


def decoding(rehearses: bool) -> Iterator[Row]:
    shape, batch = ("tiny", LongBatch(1, 2, 40, 30)) if rehearses else ("Qwen3-8B", LongBatch())
    bandwidth, steps = (best_bandwidth(2**20), 2) if rehearses else (best_bandwidth(), 64)
    medians = []
    yield "Reading memory", f"{bandwidth / 1e9:,.0f} GB/s", "", ""
    for mode in MODES:
        with _decoder(shape, mode, rehearses) as generator:
            seconds, captures = [], []
            for _ in range(4):
                release_cached_memory(current_device())
                with batch.decoding(generator, steps) as engine:
                    seconds.append(_seconds_to_finish(engine) / steps)
                captures.append(generator.runner.graphs.captures)
            floor = batch.least_bytes(generator, SHAPES[shape]["num_hidden_layers"]) / bandwidth
        del generator, engine  # The card cannot hold two models beside the cache.
        measured = seconds[1:]  # The first rollout compiles the kernels and captures the graph.
        medians.append(median(measured))
        yield (
            f"A decode step of {shape}, with {batch}, {mode}",
            f"{spread([1000 * value for value in measured], 1)} ms",
            f"Reading its weights and distinct KV: {1000 * floor:.1f} ms",
            f"{floor / medians[-1]:.0%} of the roofline",
        )
        yield "Graphs captured by three further rollouts", str(captures[-1] - captures[0]), "", ""
    yield _cost_of_determinism("a decode step", *medians)


def rollouts(rehearses: bool) -> Iterator[Row]:
    """Half of the groups start at once. Responses are of many lengths, so the rest come singly."""
    shape, groups, size, prompt, longest = ("tiny", 2, 2, 9, 3) if rehearses else ROLLOUT
    rng, rates = random.Random(0), []
    prompts = [(group,) * prompt for group in range(groups) for _ in range(size)]
    turns = [Turn(max_new_tokens=rng.randint(1 + longest // 8, longest)) for _ in prompts]
    sampled, running = sum(turn.max_new_tokens for turn in turns), len(prompts) // 2
    limit = f"--inference-dynamic-batching-max-requests={running}"
    for mode in MODES:
        with _decoder(shape, mode, rehearses, limit) as generator:
            blocks, seconds = generator.cache.footprint.blocks_to_run(prompts, longest, running), []
            for _ in range(3):
                with open_engine(
                    generator, SamplingParams(max_new_tokens=longest), blocks
                ) as engine:
                    before = engine.batches_started
                    for place, (tokens, turn) in enumerate(zip(prompts, turns, strict=True)):
                        engine.submit(tokens, turn, sample_id=place, seed=0)
                    seconds.append(_seconds_to_finish(engine))
                    passes = engine.batches_started - before
            prefilled = generator.counts.prefill_tokens
        rates.append([sampled / value for value in seconds[1:]])
        yield (
            f"A rollout of {shape}: {groups} prompts of {prompt:,} tokens x {size}, {mode}",
            f"{spread(rates[-1], 0)} tokens/s",
            "",
            f"{sampled:,} tokens sampled and {prefilled:,} prefilled, in {passes:,} passes",
        )
    yield _cost_of_determinism("a rollout", *(1 / median(own) for own in rates))


def training(rehearses: bool) -> Iterator[Row]:
    shape, prompts, tokens = ("tiny", 1, 2) if rehearses else ("Qwen3-1.7B", 16, 512)
    flops, changes = best_flops(64 if rehearses else None), {"vocab_size": 256} if rehearses else {}
    yield "Matrix products", f"{flops / 1e12:,.1f} TFLOP/s", "", ""
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(Path(folder), shape=shape, **changes)
        release_cached_memory(current_device())
        work = Workload(model, None, prompts_per_step=prompts, max_new_tokens=tokens)
        flags = ([mode, MICRO_BATCH] for mode in MODES)
        runs = [partial(run_megatron_rl, extra_flags=own) for own in flags]

        def measure(run: Callable[..., None], steps: int) -> Contender:
            """One after the other, since the card cannot hold two."""
            take_turns([contender := Contender(run, work)], 1 if rehearses else steps)
            return contender

        # Ours come first, in case the peer outlasts the time on the card.
        ours, free = (measure(run, 3) for run in runs)
        title, shares = (
            f"A step of {shape}, {prompts} prompts x 8 x {tokens} tokens",
            ours.measured("mfu"),
        )
        yield title, f"{spread(ours.measured('step_seconds'), 2)} s", "", ""
        known = "the device's peak is not known" if None in shares else f"{median(shares):.0%}"
        yield "Training's MFU", known, "", ""
        for name in ("step", "train"):
            seconds = (median(one.measured(f"{name}_seconds")) for one in (ours, free))
            yield _cost_of_determinism("a step" if name == "step" else "its training", *seconds)
        planned, peak = _planned_bytes(work), max(ours.measured("peak_bytes"))
        error = "" if rehearses else f"{planned / peak - 1:+.0%}"  # The pretend GPU has no peak.
        yield "`plan`'s estimate of the peak memory", f"{planned / 1e9:.1f} GB", "", error
        plain = measure(partial(run_plain_loop, micro_batch=8), 2)
    for title, name, peer in [
        ("The step", "step_seconds", "Both"),
        ("Its rollout", "rollout_seconds", "transformers' `generate`"),
        ("Its training", "train_seconds", "A plain training loop"),
    ]:
        own, theirs = ours.measured(name), plain.measured(name)
        gain = f"{median(theirs) / median(own):.2f}x"
        yield title, f"{spread(own, 2)} s", f"{peer}: {spread(theirs, 2)} s", gain
    yield "Its peak memory", f"{ours.peak_gb:.1f} GB", f"{plain.peak_gb:.1f} GB", ""


def _planned_bytes(work: Workload) -> float:
    with flags_of(work) as flags, redirect_stdout(io.StringIO()) as printed:
        cli.main(["plan", *flags, MICRO_BATCH, "--world-size=1", "--json"])
    return json.loads(printed.getvalue())["peak_gb"] * 2**30


@contextmanager
def _decoder(shape: str, mode: str, rehearses: bool, *flags: str) -> Iterator[Any]:
    gc.collect()
    precision = "--bf16" if native_dtype() == torch.bfloat16 else "--fp32"
    changes = {"vocab_size": 256} if rehearses else {}
    with (
        arithmetic(is_deterministic=mode == MODES[0]),
        random_generator(shape, precision, mode, *flags, **changes) as generator,
    ):
        yield generator


def _seconds_to_finish(engine: Any) -> float:
    start = synchronised_time()
    while engine.has_work:
        engine.step()
    return synchronised_time() - start


def _cost_of_determinism(work: str, with_it: float, without: float) -> Row:
    return f"What deterministic mode costs {work}", "", "", f"{with_it / without:.2f}x the time"


PARTS = {part.__name__: part for part in (decoding, rollouts, training)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on any device")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --rehearse checks this script without one")
    silence_libraries()
    print(f"On {describe(current_device())}, with torch {torch.__version__}; median (range)\n")
    print("| Work | megatron_rl | Peer | Result |\n|---|---|---|---|")
    for row in PARTS[args.part](args.rehearse):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
