"""Reads the recordings that a run trains on, each rank a part."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_rl.batch.share import SampleShare
from megatron_rl.errors import InputError
from megatron_rl.replay.recording import read_part
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample
from megatron_rl.util.files import fill_template


@dataclass(frozen=True)
class Recordings:
    """`check_sample` refuses what the model could not take."""

    template: str
    flag: str
    check_sample: Callable[[Sample], None]
    ranks: Ranks

    def check_present(self, rollout_ids: Iterable[int]) -> None:
        paths = (fill_template(self.template, rollout_id) for rollout_id in rollout_ids)
        missing = [path for path in paths if not path.is_file()]
        if missing:
            others = f", nor are {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InputError(
                f"{self.flag}: {missing[0]} is not there{others}; record it, or shorten the run"
            )

    def load(self, rollout_id: int) -> tuple[SampleShare, dict[str, Any]]:
        """Collective. Returns the samples and the metadata."""
        path = fill_template(self.template, rollout_id)
        samples, metadata = read_shared(path, self.ranks, self.check_sample)
        if np.isnan(samples.table.reward).all():
            raise InputError(f"{path} has no sample with a reward")
        return samples, metadata


def read_shared(
    path: Path, ranks: Ranks, check: Callable[[Sample], None] = lambda sample: None
) -> tuple[SampleShare, dict[str, Any]]:
    """Collective. All ranks refuse the file for its first bad sample, whichever read that."""
    own, metadata = ranks.agree_on(lambda: read_part(path, ranks.rank, ranks.size, check))
    return SampleShare.gather(own, ranks), metadata
