"""Records a run's rollouts."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megatron_rl.errors import SharedRunError
from megatron_rl.replay.recording import save_rollouts
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample
from megatron_rl.util.files import fill_template


@dataclass(frozen=True)
class Recorder:
    """Its methods are collective, and rank 0 writes. `trail` is for steps only."""

    template: str | None
    evaluation_metadata: Mapping[str, Any]
    trail: str | None = None
    ranks: Ranks = field(default_factory=Ranks)

    def record_step(
        self, rollout_id: int, samples: Sequence[Sample], metadata: Mapping[str, Any]
    ) -> None:
        for template in filter(None, (self.template, self.trail)):
            self._write(fill_template(template, rollout_id), samples, rollout_id, metadata)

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
        self._write(fill_template(self.template, f"eval_{step}"), samples, step, metadata)

    def _write(
        self, path: Path, samples: Sequence[Sample], rollout_id: int, metadata: Mapping[str, Any]
    ) -> None:
        failures = []
        try:
            if self.ranks.rank == 0:
                save_rollouts(path, recordable(samples), rollout_id=rollout_id, metadata=metadata)
        except OSError as error:
            failures.append(f"cannot write the recording {path}: {error.strerror or error}")
        for failure in self.ranks.concatenate(failures):
            raise SharedRunError(failure)


def recordable(samples: Sequence[Sample]) -> list[Sample]:
    """A recording holds JSON's types, so dates and decimals go as text, and bytes as base64."""

    def as_text(value: Any) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    def in_json(value: Any) -> Any:
        return json.loads(json.dumps(value, default=as_text))

    return [
        replace(s, prompt=in_json(s.prompt), label=in_json(s.label), metadata=in_json(s.metadata))
        for s in samples
    ]
