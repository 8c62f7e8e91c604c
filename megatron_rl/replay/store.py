"""The recordings that a run trains on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.replay.recording import load_rollouts
from megatron_rl.samples import Sample
from megatron_rl.util.files import fill_template


@dataclass(frozen=True)
class Recordings:
    """`check_sample` refuses what the model could not take."""

    template: str
    flag: str
    check_sample: Callable[[Sample], None]

    def check_present(self, rollout_ids: Iterable[int]) -> None:
        paths = (fill_template(self.template, rollout_id) for rollout_id in rollout_ids)
        missing = [path for path in paths if not path.is_file()]
        if missing:
            others = f", nor are {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InputError(
                f"{self.flag}: {missing[0]} is not there{others}; record it, or shorten the run"
            )

    def load(self, rollout_id: int) -> tuple[list[Sample], Mapping[str, Any]]:
        path = fill_template(self.template, rollout_id)
        samples, metadata = load_rollouts(path)
        if all(sample.reward is None for sample in samples):
            raise InputError(f"{path} has no sample with a reward")
        for place, sample in enumerate(samples):
            try:
                self.check_sample(sample)
            except InputError as error:
                raise InputError(f"{path}, sample {place}: {error}") from None
        return samples, metadata
