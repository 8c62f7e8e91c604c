"""`megatron-rl plan`: train's flags, checked and sized as if for another machine."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.config.parser import Parser, explained
from megatron_rl.config.settings import positive, positive_int
from megatron_rl.errors import InputError
from megatron_rl.util.secrets import masked_texts
from megatron_rl.util.text import printable

_USAGE = "%(prog)s TRAIN_FLAGS --world-size N [--gpu-memory-gb 80] [--device cuda] [--json]"
_DESCRIPTION = """Checks train's flags in one process as if for N GPUs, and estimates a rank's
memory, from the model's config and tokenizer alone. Where the run does not fit, it suggests
settings that do, and exits with 1. `megatron-rl train --help` lists the other flags."""
_DEFAULT_GPU_GB = 80


def main(argv: Sequence[str]) -> int:
    own, train_flags = _parse(argv)
    silence_libraries()
    with redirect_stdout(sys.stderr):  # What a library prints must not spoil the JSON.
        from megatron_rl.estimate.parts import gpu, share_of_this_machine
        from megatron_rl.estimate.verdict import Verdict

        if own.device == "cpu":
            hardware = share_of_this_machine(own.world_size)
        else:
            hardware = gpu((own.gpu_memory_gb or _DEFAULT_GPU_GB) * 2**30)
        verdict = Verdict.of(train_flags, own.world_size, hardware)
    if own.json:
        print(json.dumps(masked_texts(verdict.as_json()), indent=2))
    else:
        print(*map(printable, verdict.lines()), sep="\n")
    return 0 if verdict.estimate.fits else 1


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
        "--gpu-memory-gb",
        type=explained(positive),
        metavar="N",
        help=f"the memory of each GPU ({_DEFAULT_GPU_GB})",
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
    return own, train_flags
