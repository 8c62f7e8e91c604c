"""The reasons to stop a run early, after a whole step."""

import signal
import time
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from megatron_rl.config import SavingConfig
from megatron_rl.runtime.signals import handling

if TYPE_CHECKING:
    from megatron_rl.runtime.ranks import Ranks


class EarlyExit:
    """Create it first of all: the clock starts from then on."""

    def __init__(self, config: SavingConfig) -> None:
        self._config = config
        self._started = time.monotonic()
        self._signalled = False
        self.reason: str | None = None

    @property
    def minutes(self) -> float:
        return (time.monotonic() - self._started) / 60

    def catching_sigterm(self) -> AbstractContextManager[None]:
        numbers = [signal.SIGTERM] if self._config.exit_signal_handler else []
        return handling(numbers, self._on_signal)

    def is_due(self, step: int, ranks: "Ranks") -> bool:
        """Collective, since a signal may reach one rank only and clocks differ."""
        config, minutes = self._config, self.minutes
        reasons = {
            "SIGTERM": self._signalled,
            "--exit-interval": config.exit_interval and step % config.exit_interval == 0,
            "--exit-duration-in-mins": minutes >= (config.exit_duration_in_mins or float("inf")),
        }
        found = ranks.concatenate([reason for reason, holds in reasons.items() if holds])
        self.reason = found[0] if found else None
        return bool(found)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True
