"""The weights that samples come from, which may be older than the trainer's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.checkpoint.manifest import RunState
from megatron_rl.checkpoint.resume import Checkpoint
from megatron_rl.checkpoint.stateful import PendingSave
from megatron_rl.config import PlacementConfig
from megatron_rl.rollout.generator import GeneratorWeights
from megatron_rl.runtime.job import Job


@dataclass(frozen=True)
class BehaviourPolicy:
    """Every method is collective over the job. A rank that only trains has no `weights`."""

    sync_weights: Callable[[int], None]
    weights: GeneratorWeights | None
    config: PlacementConfig
    job: Job
    folder_name: str = "generator"  # Where a checkpoint has the weights.

    def sync_if_due(self, state: RunState) -> None:
        if self._is_sync_due(state):
            self.sync_weights(state.policy_version)
            state.generator_version = state.policy_version

    @contextmanager
    def current(self, state: RunState) -> Iterator[None]:
        """Lends the generator the trainer's weights, while its own wait on the host."""
        weights = self.weights if self._still_needed(state) else None
        own = weights.tensors() if weights else {}
        kept = {name: tensor.to("cpu", copy=True) for name, tensor in own.items()}
        self.sync_weights(state.policy_version)
        try:
            yield
        finally:  # After a failed evaluation, the run still saves these weights.
            for name, tensor in own.items():
                tensor.copy_(kept[name])
            if weights:
                weights.set_version(state.generator_version or 0)

    def prepare_save(self, state: RunState, folder: Path, job: Job, *, copy: bool) -> PendingSave:
        if not (self.weights and self._still_needed(state)):
            return PendingSave()
        (folder / self.folder_name).mkdir(exist_ok=True)
        return PendingSave(
            self.weights.prepare_save(folder / self.folder_name, job.role, copy=copy)
        )

    def load(self, checkpoint: Checkpoint, note: Callable[[str], None]) -> None:
        state, folder = checkpoint.manifest.run_state, checkpoint.folder / self.folder_name
        version = state.generator_version
        if version is None or not self._still_needed(state):
            if not self._is_sync_due(state):  # It was saved after the sync of a step that failed.
                state.generator_version = None
            return
        if not folder.is_dir():
            note(f"the checkpoint has no weights of version {version} for this generator; it syncs")
            state.generator_version = None
        elif self.weights:
            self.weights.load(folder)
            self.weights.set_version(version)

    def is_saved_for(self, state: RunState, checkpoint: Checkpoint) -> bool:
        """Whether the checkpoint has the weights that sample in that state."""
        return (checkpoint.folder / self.folder_name).is_dir() and not self._is_sync_due(state)

    def _is_sync_due(self, state: RunState) -> bool:
        interval, version = self.config.update_weights_interval, state.generator_version
        return version is None or version < state.policy_version // interval * interval

    def _still_needed(self, state: RunState) -> bool:
        """Under lag, injection's gate scores the waiting batch with the weights that made it."""
        if state.generator_version is None or not self.config.is_off_policy:
            return False
        return bool(self.config.rl_generation_lag) or not self._is_sync_due(state)
