"""`megatron-rl plan`: train's flags, checked and sized as if for another machine."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.config.parser import Parser, explained
from megatron_rl.config.settings import positive, positive_int
from megatron_rl.errors import InputError
from megatron_rl.runtime.cards import CARDS, DEFAULT_CARD, Ceilings
from megatron_rl.util.secrets import masked_texts
from megatron_rl.util.text import printable

_USAGE = "%(prog)s TRAIN_FLAGS --world-size N [--gpu H100] [--response-lengths RUN_OR_MEDIAN]"
_DESCRIPTION = """Checks train's flags in one process as if for N GPUs, and estimates a rank's
memory and a step's least time, from the model's config and tokenizer alone. Where the run does not
fit, it suggests settings that do, and exits with 1. `megatron-rl train --help` lists the other
flags."""


def main(argv: Sequence[str]) -> int:
    own, train_flags = _parse(argv)
    silence_libraries()
    with redirect_stdout(sys.stderr):  # What a library prints must not spoil the JSON.
        from megatron_rl.estimate.parts import gpu, share_of_this_machine
        from megatron_rl.estimate.responses import Logged, LongTailed
        from megatron_rl.estimate.verdict import Verdict

        if own.device == "cpu":
            hardware = share_of_this_machine(own.world_size)
        else:
            hardware = gpu((own.gpu_memory_gb or CARDS[own.gpu or DEFAULT_CARD].memory_gb) * 2**30)
        given = own.response_lengths
        responses = Logged.read(given) if isinstance(given, Path) else given and LongTailed(given)
        verdict = Verdict.of(train_flags, own.world_size, hardware, _ceilings(own), responses)
    if own.json:
        print(json.dumps(masked_texts(verdict.as_json()), indent=2))
    else:
        print(*map(printable, verdict.lines()), sep="\n")
    return 0 if verdict.estimate.fits else 1


def _ceilings(own: argparse.Namespace) -> Ceilings | None:
    if own.peak_tflops:
        return Ceilings("as given", own.peak_tflops * 1e12, own.memory_gb_per_s * 1e9)
    if own.device == "cpu":
        return None
    if own.gpu:
        return CARDS[own.gpu].ceilings
    return replace(CARDS[DEFAULT_CARD].ceilings, name=f"{DEFAULT_CARD}, assumed; --gpu sets it")


def _run_or_median(word: str) -> Path | float:
    """A word that reads as a number is one. `./400` is a folder."""
    try:
        median = float(word)
    except ValueError:
        if word.strip():
            return Path(word).expanduser()
        median = 0
    if not 1 <= median < 2**31:
        raise ValueError("a run's folder, or a median of 1 token or more")
    return median


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(prog="megatron-rl plan", usage=_USAGE, description=_DESCRIPTION)
    parser.add_argument(
        "--world-size",
        type=explained(positive_int),
        required=True,
        metavar="N",
        help="the ranks of the whole job, which is one for each GPU",
    )
    parser.add_argument(
        "--gpu",
        type=str.upper,
        choices=list(CARDS),
        help=f"the card whose memory and ceilings are taken ({DEFAULT_CARD})",
    )
    parser.add_argument(
        "--gpu-memory-gb",
        type=explained(positive),
        metavar="N",
        help="the memory of each GPU; default: the card's",
    )
    parser.add_argument(
        "--peak-tflops",
        type=explained(positive),
        metavar="N",
        help="with the next, the ceilings of any other device: a rank's dense TFLOP/s",
    )
    parser.add_argument(
        "--memory-gb-per-s",
        type=explained(positive),
        metavar="N",
        help="a rank's memory bandwidth",
    )
    parser.add_argument(
        "--response-lengths",
        type=explained(_run_or_median),
        metavar="RUN_OR_MEDIAN",
        help="a run's folder, or the median of a long-tailed spread; default: a fifth of the limit",
    )
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu: all the ranks share this machine's memory (cuda)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON alone")
    own, train_flags = parser.parse_known_args(argv)
    if own.device == "cpu" and own.gpu_memory_gb:
        raise InputError(
            "--gpu-memory-gb is for --device cuda; a CPU run has this machine's memory"
        )
    if own.device == "cpu" and own.gpu:
        raise InputError("--gpu is for --device cuda")
    if (own.peak_tflops is None) != (own.memory_gb_per_s is None):
        raise InputError("--peak-tflops and --memory-gb-per-s need each other")
    return own, train_flags
