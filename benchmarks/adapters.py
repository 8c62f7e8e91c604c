"""The reference step with LoRA, beside the full step and beside TRL's GRPOTrainer with PEFT."""

import argparse
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.contenders import Report, run_megatron_rl, run_trl
from benchmarks.random_models import write_random_model
from benchmarks.speed import SECONDS, describe_arithmetic, parse_step_arguments
from benchmarks.turns import Contender, take_turns
from benchmarks.workload import MODEL, Workload, spread
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.runtime.device import current_device, describe

RANK, ALPHA, TARGETS = 16, 32, "all-linear"
LORA_FLAGS = [f"--lora-rank={RANK}", f"--lora-alpha={ALPHA}", f"--target-modules={TARGETS}"]


def run_trl_with_peft(work: Workload, report: Report, micro_batch: int) -> None:
    from peft import LoraConfig

    config = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=TARGETS, task_type="CAUSAL_LM")
    run_trl(work, report, micro_batch, peft_config=config)


def table(contenders: Mapping[str, Contender]) -> Iterator[str]:
    """Each row is compared with the first."""
    yield "| Contender | Step | Peak memory | LoRA's gain | LoRA's share of the memory |"
    yield "|---|---|---|---|---|"
    lora = next(iter(contenders.values()))
    for title, contender in contenders.items():
        seconds = contender.measured(SECONDS)
        gain = median(seconds) / median(lora.measured(SECONDS))
        ratios = (
            "|" if contender is lora else f"{gain:.2f}x | {lora.peak_gb / contender.peak_gb:.0%}"
        )
        yield f"| {title} | {spread(seconds, 1)} s | {contender.peak_gb:.2f} GB | {ratios} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-micro-batch", type=int, default=8, choices=[1, 2, 4, 8, 16, 32])
    args = parse_step_arguments(parser)
    silence_libraries()
    size = args.trl_micro_batch
    runs = {
        f"megatron_rl with LoRA of rank {RANK}": partial(run_megatron_rl, extra_flags=LORA_FLAGS),
        "megatron_rl, training every weight": run_megatron_rl,
        f"TRL with PEFT, at micro-batch {size}": partial(run_trl_with_peft, micro_batch=size),
    }
    with tempfile.TemporaryDirectory() as scratch:
        model = MODEL if args.gsm8k else write_random_model(Path(scratch, "plain"))
        print(f"On {describe(current_device())}, {describe_arithmetic()}; median (range)\n")
        work = Workload(model, args.gsm8k)
        contenders = {title: Contender(run, work) for title, run in runs.items()}
        take_turns(contenders.values(), args.steps)
    print(*table(contenders), sep="\n")


if __name__ == "__main__":
    main()
