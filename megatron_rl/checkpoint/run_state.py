"""The only record of a run's progress."""

from dataclasses import dataclass, field


@dataclass
class RunState:
    step: int = 0
    policy_version: int = 0  # The steps that the weights have trained.
    generator_version: int | None = None  # The same, as of the generator's last sync.
    prompts_drawn: int = 0
    experts_drawn: int = 0
    learning_rates: list[float] = field(default_factory=list)  # One for each update.
