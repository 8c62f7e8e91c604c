"""The prompts of all of a run's tasks, and the curriculum that passes some of them over."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from megatron_rl.batch.table import SampleTable
from megatron_rl.checkpoint.manifest import DamageError
from megatron_rl.config import DataConfig
from megatron_rl.config.tasks import metric_prefix
from megatron_rl.data.shares import Shares
from megatron_rl.data.stream import Stream
from megatron_rl.errors import refuse_newer
from megatron_rl.samples import Sample

FORMAT_VERSION = 1
_KEY = "mean_reward/"


@dataclass(frozen=True)
class PromptStream:
    """A checkpoint may hold it while the run goes on, so it is replaced and never changed."""

    shares: Shares
    streams: Mapping[str, Stream[Sample]]
    curricula: Mapping[str, DataConfig] = field(default_factory=dict)  # Of the tasks that have one.
    # The mean reward of each row's latest group, or NaN.
    means: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)

    def row(self, number: int) -> Sample:
        task = self.shares.task_at(number)
        return replace(self.streams[task].row(self.shares.count_before(task, number)), task=task)

    def next_draws(self, task: str, cursor: int, count: int) -> list[int]:
        """Returns the places in the task's stream of its next prompts, from the cursor on."""
        if task not in self.curricula:
            return list(range(cursor, cursor + count))
        stream, is_kept, found = self.streams[task], ~self._is_passed_over(task), list[int]()
        while len(found) < count:
            epoch, place = divmod(cursor, len(is_kept))
            retries = (epoch + 1) % self.curricula[task].curriculum_retry_epochs == 0
            usable = np.flatnonzero(is_kept[stream.order(epoch)[place:]] | retries)
            found += (cursor + usable[: count - len(found)]).tolist()
            cursor += len(is_kept) - place
        return found

    def after(self, table: SampleTable) -> "PromptStream":
        """Takes in the rewards of these groups."""
        if not self.curricula:
            return self
        means = {task: self._means_of(task).copy() for task in self.curricula}
        for group, rewards in zip(table.groups(), table.group_rewards(), strict=True):
            number, known = int(table.group[group[0]]), [r for r in rewards if r is not None]
            if known and (task := self.shares.task_at(number)) in means:
                row = self.streams[task].place(self.shares.count_before(task, number))
                # The mean of equal rewards may round off a bound that each of them is on.
                means[task][row] = min(max(fmean(known), min(known)), max(known))
        return replace(self, means=means)

    def metrics(self) -> dict[str, float]:
        return {
            f"{metric_prefix(task)}passed_over_ratio": float(self._is_passed_over(task).mean())
            for task in self.curricula
        }

    def write_curriculum(self, path: Path) -> None:
        arrays = {_KEY + task: self._means_of(task) for task in self.curricula}
        path.write_bytes(save(arrays, {"format_version": str(FORMAT_VERSION)}))

    def with_curriculum(self, path: Path, note: Callable[[str], None]) -> "PromptStream":
        try:
            with safe_open(path, "numpy") as file:
                version = int(file.metadata()["format_version"])
                means = {key.removeprefix(_KEY): file.get_tensor(key) for key in list(file.keys())}
        except (OSError, SafetensorError, LookupError, TypeError, ValueError):
            raise DamageError(f"{path} is damaged") from None
        refuse_newer(path, version, FORMAT_VERSION)
        if means.keys() - self.curricula.keys():
            note("a curriculum is now off, so what it knew of the prompts is not kept")
        return replace(self, means=means)

    def _means_of(self, task: str) -> NDArray[np.float64]:
        known = self.means.get(task)
        return np.full(len(self.streams[task].rows), np.nan) if known is None else known

    def _is_passed_over(self, task: str) -> NDArray[np.bool_]:
        means, (least, most) = self._means_of(task), self.curricula[task].curriculum_bounds
        return (means <= least) | (means >= most)


@dataclass
class Draw:
    """Draws a round's prompts. `moved` is how far each task's cursor has gone from `start`."""

    prompts: PromptStream
    start: Counter[str]
    moved: Counter[str] = field(default_factory=Counter)

    def take(self, counts: Mapping[str, int]) -> list[int]:
        """Returns the prompts' numbers."""
        numbers = []
        for task, count in counts.items():
            places = self.prompts.next_draws(task, self.start[task] + self.moved[task], count)
            numbers += [self.prompts.shares.slot_of(task, place) for place in places]
            self.moved[task] = places[-1] + 1 - self.start[task]
        return sorted(numbers)
