"""Rollouts on our engine and on plain vLLM, which take turns at the same prompts."""

import argparse
import json
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.engines import Exchange, Script, play_ours, play_vllm
from benchmarks.lengths import Lognormal
from benchmarks.random_models import SHAPES, write_random_model
from benchmarks.speed import RATE, describe_arithmetic, parse_step_arguments
from benchmarks.turns import Contender, take_turns
from benchmarks.workload import MODEL, Workload, spread
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.models.codec import Codec
from megatron_rl.models.source import ModelSource
from megatron_rl.runtime.device import current_device, describe, release_cached_memory

TURNS, LONG_PROMPT = 4, 1000
# Small blocks share more of a prompt, and large ones are faster to read. A GPU gets the defaults.
CPU_SETTINGS = [{"block_size": 32}, {"block_size": 128}]


def reference(work: Workload, step: int) -> Script:
    samples = [[Exchange(prompt, work.max_new_tokens)] for prompt in _prompts(work, step)]
    return Script(samples, stops_at_eos=True)


def long_prompts(work: Workload, step: int) -> Script:
    """All begin with the same worked examples, which only vLLM shares between groups."""
    half = max(work.prompts_per_step // 2, 1)
    return reference(replace(work, prompts_per_step=half, prompt_tokens=LONG_PROMPT), step)


def long_tail(work: Workload, step: int) -> Script:
    lengths, first = Lognormal(work.max_new_tokens), step * work.samples_per_step
    numbered = enumerate(_prompts(work, step), first)
    return Script([[Exchange(prompt, lengths.of(n))] for n, prompt in numbered], stops_at_eos=False)


def unshared(work: Workload, step: int) -> Script:
    return reference(replace(work, prompts_per_step=work.samples_per_step, group_size=1), step)


def episodes(work: Workload, step: int) -> Script:
    """Tools answer at once, each with tokens of its own, twice as many as the mean turn has."""
    lengths, samples = Lognormal(max(work.max_new_tokens // TURNS, 1)), []
    for index, prompt in enumerate(_prompts(work, step), step * work.samples_per_step):
        rng = random.Random(index)
        results = [tuple(rng.choices(prompt, k=2 * lengths.mean)) for _ in range(TURNS - 1)]
        given = enumerate([prompt, *results], index * TURNS)
        samples.append([Exchange(tokens, lengths.of(n)) for n, tokens in given])
    return Script(samples, stops_at_eos=False)


ROWS: dict[str, tuple[str, Callable[[Workload, int], Script]]] = {
    "reference": ("The reference rollout", reference),
    "long_prompts": ("Long prompts", long_prompts),
    "long_tail": ("Long-tailed responses", long_tail),
    "unshared": ("No shared prompts", unshared),
    "episodes": ("Episodes", episodes),
}


def _prompts(work: Workload, step: int) -> list[tuple[int, ...]]:
    """Returns each sample's."""
    known, first = _tokenized(work), step * work.prompts_per_step
    numbers = range(first, first + work.prompts_per_step)
    return [known[number % len(known)] for number in numbers for _ in range(work.group_size)]


@cache
def _tokenized(work: Workload) -> list[tuple[int, ...]]:
    return list(map(Codec(ModelSource(work.model)).encode, work.conversations()))


def _warm_up(work: Workload) -> Script:
    """Its samples end one by one, so both engines meet every size of batch."""
    numbered = enumerate(_prompts(work, 0), 1)
    return Script([[Exchange(prompt, n)] for n, prompt in numbered], stops_at_eos=False)


def _start_vllm(work: Workload, scripts: list[Script], **settings: Any) -> Contender:
    with patch.dict(os.environ, settings.pop("env", {})):  # A process reads some only as it starts.
        return Contender(partial(play_vllm, scripts=scripts, settings=settings), work)


def table(work: Workload, rows: list[str], steps: int, settings: list[Any]) -> Iterator[str]:
    """Each of vLLM's `settings` has a process, and a row of the table."""
    scripts = [_warm_up(work), *(ROWS[name][1](work, n) for name in rows for n in range(steps))]
    ours = Contender(partial(play_ours, scripts=scripts), work)
    peers = [_start_vllm(work, scripts, **one) for one in settings]
    yield "| Rollout | megatron_rl, tokens/s | vLLM | Gain | Sampled | Prefilled | Log-prob |"
    yield "|---|---|---|---|---|---|---|"
    for name in rows:
        for contender in (ours, *peers):
            contender.timings.clear()
        for _ in range(steps):
            for contender in (ours, *peers):
                contender.timings.append(contender.step())
        for peer, own in zip(peers, settings, strict=True):
            yield _row(ROWS[name][0] + f", with {json.dumps(own)}" * (len(peers) > 1), ours, peer)
    take_turns([ours, *peers], 0)


def _row(title: str, *both: Contender) -> str:
    """The gain is of each step's pair of rollouts, which ran one just after the other."""

    def medians(figure: Callable[[Any], float], form: str) -> str:
        return " and ".join(format(median(map(figure, one.timings)), form) for one in both)

    if len({own["threads"] for one in both for own in one.measured("metrics")}) > 1:
        raise RuntimeError("the engines ran with different numbers of threads")
    rates = [one.measured(RATE) for one in both]
    cells = [
        *(spread(own, 0) for own in rates),
        spread([ours / theirs for ours, theirs in zip(*rates, strict=True)], 2),
        medians(lambda timing: sum(timing.lengths), ",.0f"),
        medians(lambda timing: timing.metrics["prefilled"], ",.0f"),
        medians(lambda timing: timing.metrics["log_prob"], ".2f"),
    ]
    return f"| {title} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--shape", choices=SHAPES, default="SmolLM2-135M", help="of random weights")
    parser.add_argument("--prompts", type=int, default=4, help="of 8 samples each")
    parser.add_argument("--tokens", type=int, default=64, help="a response's most, or mean")
    parser.add_argument(
        "--vllm-settings",
        type=json.loads,
        nargs="+",
        help='JSON for vLLM\'s LLM, with its variables under "env"; several compete',
    )
    args = parse_step_arguments(parser)
    if not find_spec("vllm"):
        parser.error("vLLM is not installed")
    silence_libraries()
    on_gpu = torch.cuda.is_available()
    settings = args.vllm_settings or ([{}] if on_gpu else CPU_SETTINGS)
    peer = f"vLLM {version('vllm')}{'' if on_gpu else ' (a local CPU build)'}"
    print(f"On {describe(current_device())}, {describe_arithmetic()}, beside {peer}")
    print("A median (range); of two figures, ours is the first\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        model = MODEL if args.gsm8k else write_random_model(Path(folder), shape=args.shape)
        release_cached_memory(current_device())
        work = Workload(
            model, args.gsm8k, prompts_per_step=args.prompts, max_new_tokens=args.tokens
        )
        for line in table(work, args.rows, args.steps, settings):
            print(line, flush=True)


if __name__ == "__main__":
    main()
