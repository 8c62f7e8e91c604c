"""Episodes whose tools wait: a rollout against its bounds, and a step beside TRL's."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.calling_model import write_calling_model
from benchmarks.contenders import run_megatron_rl, run_trl
from benchmarks.lookup import LONGEST_WAIT, lookup, share_of_longest_wait
from benchmarks.speed import SECONDS, describe_arithmetic, row
from benchmarks.turns import Contender, take_turns
from benchmarks.workload import Workload, spread, synchronised_time
from megatron_rl import Episodes, Sample, SamplingParams
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.runtime.device import claim_device, current_device, describe, keep_freed_memory
from megatron_rl.samples import make_groups

TURNS, TOOL = 4, f"{Path(__file__).with_name('lookup.py')}:lookup"


@dataclass(frozen=True)
class Lookups(Workload):
    def conversations(self) -> list[list[dict[str, str]]]:
        question = "Which colour does the archive give for the house of family {}?"
        return [[{"role": "user", "content": question.format(n)}] for n in range(1000, 1400)]


def waiting(longest: float) -> Episodes:
    os.environ[LONGEST_WAIT] = str(longest)  # Workers get the variables that are set now.
    return Episodes(tools=[TOOL], max_turns=TURNS)


def total_wait(sample: Sample) -> float:
    """The last turn's call never runs."""
    calls = [call for message in sample.messages[:-1] for call in message.get("tool_calls", ())]
    return sum(share_of_longest_wait(call["function"]["arguments"]["key"]) for call in calls)


def rollouts(work: Workload, args: argparse.Namespace) -> Iterator[str]:
    from megatron_rl.backends.megatron.backend import build_actor
    from megatron_rl.config.flags import parse_flags
    from megatron_rl.models.codec import Codec
    from megatron_rl.models.source import ModelSource
    from megatron_rl.runtime.job import joined

    prompts = [Sample(prompt=one) for one in work.conversations()[: work.prompts_per_step]]
    everyone = make_groups(prompts, work.group_size)
    sampling = SamplingParams(max_new_tokens=work.max_new_tokens)
    with joined(claim_device(), timedelta(hours=1)) as job:
        backend = build_actor(parse_flags([]).spec, Codec(ModelSource(work.model)), 1, job)
        backend.sync_weights(0)

        def timed(samples: list[Sample], episodes: Episodes) -> float:
            draws.clear()
            start = synchronised_time()
            backend.run_episodes(samples, sampling, episodes)
            return synchronised_time() - start

        runner, draws = backend.generator.runner, list[bool]()
        run_pass = runner.run

        def counted(prefill: Any, sequences: list[Any]) -> Any:
            draws.append(bool(sequences))
            return run_pass(prefill, sequences)

        runner.run, instant = counted, waiting(0)
        played = backend.run_episodes(everyone, sampling, instant)
        args.notes.append(describe_tokens(played, backend.generator.counts.prefill_tokens))
        slowest = [everyone[max(played, key=total_wait).index]]
        yield "| Longest wait, s | Compute alone, s | Slowest alone, s | Rollout, s | Ratio |"
        yield "|---|---|---|---|---|"
        for longest in args.waits:
            slow = waiting(longest)
            slow.runner.describe(job.everyone)
            runs = ((everyone, instant), (slowest, slow), (everyone, slow))
            rounds = [[timed(*run) for run in runs] for _ in range(args.rounds)]
            ratios = [whole / max(bounds) for *bounds, whole in rounds]
            cells = " | ".join(spread(column, 1) for column in zip(*rounds, strict=True))
            yield f"| {longest:g} | {cells} | {spread(ratios, 2)} |"
            args.notes.append(
                f"With waits of up to {longest:g} s, the last rollout made {len(draws)} forward "
                f"passes, which is {len(draws) / sum(draws):.3f}x the {sum(draws)} that decoded."
            )


def describe_tokens(played: list[Sample], prefilled: int) -> str:
    prompts = sum(map(len, {sample.prompt_tokens for sample in played}))
    observed = sum(sample.loss_mask.count(0) for sample in played)
    turns = fmean(sum(m["role"] == "assistant" for m in sample.messages) for sample in played)
    return (
        f"{len(played)} episodes of {turns:.2f} turns sampled "
        f"{sum(sum(sample.loss_mask) for sample in played):,} tokens. Prefill computed "
        f"{prefilled:,}, which is {prefilled / (prompts + observed):.3f}x the {prompts:,} of "
        f"distinct prompts and {observed:,} of observations."
    )


def step(work: Workload, args: argparse.Namespace) -> Iterator[str]:
    os.environ[LONGEST_WAIT], size = str(args.step_wait), args.trl_micro_batch
    flags = [f"--tools={TOOL}", f"--max-turns={TURNS}"]
    ours = Contender(partial(run_megatron_rl, extra_flags=flags), work)
    trl = Contender(partial(run_trl, micro_batch=size, tools=[lookup], turns=TURNS), work)
    take_turns([ours, trl], args.steps)
    yield "| Work | megatron_rl | Peer | Gain |\n|---|---|---|---|"
    title = f"A step with waits of up to {args.step_wait:g} s"
    yield row(title, ours, trl, SECONDS, f"TRL at micro-batch {size}")
    tokens = [median(map(sum, contender.measured("lengths"))) for contender in (ours, trl)]
    args.notes.append(
        f"After their prompts, a step's episodes have {tokens[0]:,.0f} tokens here and "
        f"{tokens[1]:,.0f} in TRL. Our rollout takes {spread(ours.measured('rollout_seconds'), 1)} "
        f"s of the step. The peaks are {ours.peak_gb:.1f} and {trl.peak_gb:.1f} GB."
    )


PARTS = {part.__name__: part for part in (step, rollouts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--waits", type=float, nargs="+", default=[1, 4, 16], help="the longest")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--step-wait", type=float, default=4)
    parser.add_argument("--steps", type=int, default=2, help="measured, after the warm-up")
    parser.add_argument("--trl-micro-batch", type=int, default=4, help="it takes 10 GB at 4")
    parser.add_argument("--shape", default="SmolLM2-135M")
    args = parser.parse_args()
    args.notes = []
    silence_libraries()
    keep_freed_memory()
    print(f"On {describe(current_device())}, {describe_arithmetic()}; median (range)")
    with tempfile.TemporaryDirectory() as folder:
        model = write_calling_model(Path(folder), args.shape)
        work = Lookups(model, None, prompts_per_step=8, group_size=8, max_new_tokens=512)
        for name in args.parts:
            print(flush=True)
            for line in PARTS[name](work, args):
                print(line, flush=True)
    print("", *args.notes, sep="\n")


if __name__ == "__main__":
    main()
