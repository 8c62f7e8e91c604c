"""One GPU's figures, with random weights: a decode step and a whole step, beside its ceilings."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.ceilings import best_bandwidth, best_flops
from benchmarks.contenders import run_megatron_rl, run_plain_loop
from benchmarks.long_batch import LongBatch
from benchmarks.random_models import SHAPES, random_decoder, write_random_model
from benchmarks.turns import Contender, take_turns
from benchmarks.workload import Workload, native_dtype, spread, synchronised_time
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.runtime.device import current_device, describe, release_cached_memory

Row = tuple[str, str, str, str]


def decoding(rehearses: bool) -> Iterator[Row]:
    shape, batch = ("tiny", LongBatch(2, 2, 40, 30)) if rehearses else ("Qwen3-8B", LongBatch())
    bandwidth, steps = best_bandwidth(), 64
    yield "Reading memory", f"{bandwidth / 1e9:,.0f} GB/s", "", ""
    precision = "--bf16" if native_dtype() == torch.bfloat16 else "--fp32"
    with random_decoder(shape, precision) as decoder:
        seconds, captures = [], []
        for _ in range(4):
            release_cached_memory(current_device())
            with batch.decoding(decoder, steps) as engine:
                start = synchronised_time()
                while engine.has_work:
                    engine.step()
                seconds.append((synchronised_time() - start) / steps)
            captures.append(decoder.runner.graphs.captures)
        floor = batch.least_bytes(decoder, SHAPES[shape]["num_hidden_layers"]) / bandwidth
    measured = seconds[1:]  # The first rollout compiles the kernels and captures the graph.
    yield (
        f"A decode step of {shape}, with {batch}",
        f"{spread([1000 * value for value in measured], 1)} ms",
        f"Reading its weights and distinct KV: {1000 * floor:.1f} ms",
        f"{floor / median(measured):.0%} of the roofline",
    )
    yield "Graphs captured by three further rollouts", str(captures[-1] - captures[0]), "", ""


def training(rehearses: bool) -> Iterator[Row]:
    shape, prompts, tokens = ("tiny", 1, 8) if rehearses else ("Qwen3-1.7B", 16, 512)
    flops = best_flops()
    yield "Matrix products", f"{flops / 1e12:,.1f} TFLOP/s", "", ""
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(Path(folder), shape=shape)
        release_cached_memory(current_device())
        work = Workload(model, None, prompts_per_step=prompts, max_new_tokens=tokens)
        contenders = []
        # One after the other, since the card cannot hold both.
        for run in (
            partial(run_megatron_rl, extra_flags=["--max-tokens-per-gpu=8192"]),
            partial(run_plain_loop, micro_batch=8),
        ):
            contenders.append(Contender(run, work))
            take_turns(contenders[-1:], 3)
    for title, measure, peer in [
        (f"A step of {shape}, {prompts} prompts x 8 x {tokens} tokens", "step_seconds", "Both"),
        ("Its rollout", "rollout_seconds", "transformers' `generate`"),
        ("Its training", "train_seconds", "A plain training loop"),
    ]:
        ours, theirs = (contender.measured(measure) for contender in contenders)
        gain = f"{median(theirs) / median(ours):.2f}x"
        yield title, f"{spread(ours, 2)} s", f"{peer}: {spread(theirs, 2)} s", gain
    peaks = [f"{contender.peak_gb:.1f} GB" for contender in contenders]
    yield "Its peak memory", peaks[0], peaks[1], ""
    shares = contenders[0].measured("mfu")
    known = "the device's peak is not known" if None in shares else f"{median(shares):.0%}"
    yield "Training's MFU", known, "", ""


PARTS = {part.__name__: part for part in (decoding, training)}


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
