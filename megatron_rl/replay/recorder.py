"""Records a run's rollouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatron_rl.files import fill_template
from megatron_rl.replay.recording import save_rollouts
from megatron_rl.samples import Sample


@dataclass(frozen=True)
class Recorder:
    """Writes nothing without a template, which rank 0 alone is given. `trail` is for steps only."""

    template: str | None
    evaluation_metadata: Mapping[str, Any]
    trail: str | None = None

    def record_step(
        self, rollout_id: int, samples: Sequence[Sample], metadata: Mapping[str, Any]
    ) -> None:
        for template in filter(None, (self.template, self.trail)):
            path = fill_template(template, rollout_id)
            save_rollouts(path, samples, rollout_id=rollout_id, metadata=metadata)

    def record_evaluation(self, step: int, sets: Mapping[str, Sequence[Sample]]) -> None:
        """All sets go in one file, so each sample's metadata names its set."""
        if not self.template:
            return
        samples: list[Sample] = []
        for name, members in sets.items():
            first_index, first_group = len(samples), samples[-1].group_index + 1 if samples else 0
            samples += [
                replace(
                    sample,
                    index=first_index + sample.index,
                    group_index=first_group + sample.group_index,
                    metadata={**sample.metadata, "eval_set": name},
                )
                for sample in members
            ]
        metadata = {"policy_version": samples[0].policy_version, **self.evaluation_metadata}
        path = fill_template(self.template, f"eval_{step}")
        save_rollouts(path, samples, rollout_id=step, metadata=metadata)
