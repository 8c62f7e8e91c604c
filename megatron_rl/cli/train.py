"""`megatron-rl train`."""

from collections.abc import Sequence

from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.config.checks import checked
from megatron_rl.config.flags import parse_flags
from megatron_rl.runtime.stopping import EarlyExit


def main(argv: Sequence[str]) -> int:
    config, notes = checked(parse_flags(argv))
    early_exit = EarlyExit(config.saving)
    silence_libraries()
    from megatron_rl.run.training import train  # Seconds of imports, which --help must not pay.

    train(config, notes, early_exit)
    return 0
