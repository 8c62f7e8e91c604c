"""The weights that samples come from, which may be older than the trainer's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.backends.protocols import Generator
from megatron_rl.checkpoint.run_state import RunState
from megatron_rl.config import PlacementConfig
from megatron_rl.runtime.job import Job

GENERATOR_FOLDER = "generator"


@dataclass(frozen=True)
class BehaviourPolicy:
    """Every method is collective over the job."""

    generator: Generator
    config: PlacementConfig
    job: Job

    def sync_if_due(self, state: RunState) -> None:
        if self._is_sync_due(state):
            self.generator.sync_weights(state.policy_version)
            state.generator_version = state.policy_version

    @contextmanager
    def current(self, state: RunState) -> Iterator[None]:
        """Lends the generator the trainer's weights. Its own wait on the host."""
        version = state.generator_version if self._still_needed(state) else None
        own = self.generator.own_weights() if version is not None and self.job.generates else {}
        kept = {name: tensor.to("cpu", copy=True) for name, tensor in own.items()}
        self.generator.sync_weights(state.policy_version)
        try:
            yield
        finally:  # After a failed evaluation, the run still saves these weights.
            for name, tensor in own.items():
                tensor.copy_(kept[name])
            if own and version is not None:
                self.generator.set_version(version)

    def prepare_save(
        self, state: RunState, folder: Path, job: Job, *, copy: bool
    ) -> Callable[[], None]:
        if not (job.generates and self._still_needed(state)):
            return lambda: None
        (folder / GENERATOR_FOLDER).mkdir(exist_ok=True)
        return self.generator.prepare_save(folder / GENERATOR_FOLDER, job.role, copy=copy)

    def load(self, state: RunState, folder: Path, note: Callable[[str], None]) -> None:
        version = state.generator_version
        if version is None or not self._still_needed(state):
            if not self._is_sync_due(state):  # It was saved after the sync of a step that failed.
                state.generator_version = None
            return
        if not (folder / GENERATOR_FOLDER).is_dir():
            note(f"the checkpoint has no weights of version {version}; the generator is synced now")
            state.generator_version = None
        elif self.job.generates:
            self.generator.load(folder / GENERATOR_FOLDER)
            self.generator.set_version(version)

    def _is_sync_due(self, state: RunState) -> bool:
        interval, version = self.config.update_weights_interval, state.generator_version
        return version is None or version < state.policy_version // interval * interval

    def _still_needed(self, state: RunState) -> bool:
        """Under lag, injection's gate scores the waiting batch with the weights that made it."""
        if state.generator_version is None or not self.config.is_off_policy:
            return False
        return bool(self.config.rl_generation_lag) or not self._is_sync_due(state)
