"""`megatron-rl train`."""

from collections.abc import Sequence

from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.config.flags import read_flags
from megatron_rl.errors import Stopped
from megatron_rl.planning.launch import accept
from megatron_rl.runtime.report import report
from megatron_rl.runtime.signals import EarlyExit
from megatron_rl.util.problems import Problems


def main(argv: Sequence[str]) -> int:
    problems = Problems()
    config = read_flags(argv, problems)
    early_exit = EarlyExit(config.saving)
    silence_libraries()
    with early_exit.catching_sigterm():
        config, notes = accept(config, problems)
        from megatron_rl.run.training import train  # Seconds of imports, which --help must not pay.

        try:
            train(config, notes, early_exit)
        except Stopped as stop:
            return report(stop)
    return 0
