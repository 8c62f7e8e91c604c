"""A part of a run that a checkpoint holds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from megatron_rl.checkpoint.manifest import RunState
from megatron_rl.checkpoint.resume import Checkpoint
from megatron_rl.runtime.job import Job


@dataclass(frozen=True)
class PendingSave:
    """`write` may run in the background. `description` is the state that goes in the manifest."""

    write: Callable[[], None] = lambda: None
    description: dict[str, Any] = field(default_factory=dict)


class Stateful(Protocol):
    """Both methods are collective."""

    def prepare_save(self, state: RunState, folder: Path, job: Job, *, copy: bool) -> PendingSave:
        """With `copy`, the run goes on while the result is written."""

    def load(self, checkpoint: Checkpoint, note: Callable[[str], None]) -> None:
        """It may amend the checkpoint's run state, which the run then goes on from."""
