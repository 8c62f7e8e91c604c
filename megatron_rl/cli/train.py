"""`megatron-rl train`."""

from collections.abc import Sequence

from megatron_rl.cli.checks import checked
from megatron_rl.cli.flags import parse_flags
from megatron_rl.cli.quiet import silence_libraries


def main(argv: Sequence[str]) -> int:
    config, notes = checked(parse_flags(argv))
    silence_libraries()
    from megatron_rl.cli.run import train  # Seconds of imports, which --help must not pay.

    train(config, notes)
    return 0
