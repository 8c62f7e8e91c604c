"""Chooses the samples that fit on the page.

Every line is checked, but only its place in the file is kept. Those chosen are then read again.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from megatron_rl.metrics.files import SAMPLES_FILE
from megatron_rl.report.encoding import encode
from megatron_rl.report.folder import Run
from megatron_rl.report.records import open_records, read_records, record_at
from megatron_rl.report.sample_view import check_sample, sample_view
from megatron_rl.util.text import counted

_FEWEST_STEPS = 20  # Large steps give up samples, so that at least this many steps are shown.
_BYTES_AROUND_A_STEP = 80
# The samples of the step where one of these is at its lowest or highest are worth a look.
_TELLING_METRICS = ("rollout/reward/mean", "rollout/response_length/mean", "actor/grad_norm")


class _Line(NamedTuple):
    offset: int
    reward: float | None
    has_failed: bool


@dataclass
class _Step:
    """The chosen samples of one step. A prompt and label that several share is stored once."""

    step: int
    logged: int
    size: int = _BYTES_AROUND_A_STEP
    samples: dict[int, dict[str, Any]] = field(default_factory=dict)  # By their offsets.
    tasks: list[dict[str, Any]] = field(default_factory=list)

    def add_if_fits(self, offset: int, view: dict[str, Any], room: int) -> bool:
        task, is_new = view["task"], view["task"] not in self.tasks
        view = view | {"task": len(self.tasks) if is_new else self.tasks.index(task)}
        size = len(encode([view, task] if is_new else [view]))
        if self.size + size > room:
            return False
        self.size, self.samples[offset] = self.size + size, view
        self.tasks += [task] if is_new else []
        return True

    def view(self) -> dict[str, Any]:
        samples = [self.samples[offset] for offset in sorted(self.samples)]
        return {"step": self.step, "logged": self.logged, "tasks": self.tasks, "samples": samples}


@dataclass(frozen=True)
class ChosenSamples:
    steps: list[dict[str, Any]]
    size: int
    notes: list[str]


def choose_samples(run: Run, room: int, asked_steps: Collection[int]) -> ChosenSamples:
    """Returns at most `room` bytes of samples. The steps asked for come first, and are not cut."""
    with open_records(run.folder / SAMPLES_FILE) as file:
        lines = _lines_by_step(file)
        steps = _everything(file, lines, room)
        if steps is None:
            steps = list(_selection(file, lines, room, run, asked_steps))
    views = [step.view() for step in sorted(steps, key=lambda step: step.step)]
    notes = [*_notes_on_choice(run, views, lines)]
    if absent := [str(step) for step in asked_steps if step not in lines]:
        notes.append(f"{run.name} has no samples at step {', '.join(absent)}.")
    return ChosenSamples(views, sum(step.size for step in steps), notes)


def _lines_by_step(file: BinaryIO) -> dict[int, list[_Line]]:
    lines = defaultdict(list)
    for offset, record in read_records(file, check_sample):
        has_failed = record.get("finish_reason") == "failed"
        lines[record["step"]].append(_Line(offset, record.get("reward"), has_failed))
    return lines


def _everything(file: BinaryIO, lines: dict[int, list[_Line]], room: int) -> list[_Step] | None:
    """Returns every sample whole, or nothing if they do not all fit."""
    steps = []
    for step, own in lines.items():
        steps.append(_fill_step(file, step, own, room, whole=True))
        if len(steps[-1].samples) < len(own):
            return None
        room -= steps[-1].size
    return steps


def _selection(
    file: BinaryIO, lines: dict[int, list[_Line]], room: int, run: Run, asked: Collection[int]
) -> Iterator[_Step]:
    share = room // min(len(lines), _FEWEST_STEPS)
    for step in dict.fromkeys([*asked, *_telling_steps(run, lines), *_coarse_first(sorted(lines))]):
        if step not in lines:
            continue
        limit = room if step in asked else min(share, room)
        chosen = _fill_step(file, step, lines[step], limit, whole=step in asked)
        if not chosen.samples:  # One sample may be larger than a step's share.
            chosen = _fill_step(file, step, lines[step], room, whole=False, most=1)
        if chosen.samples:
            room -= chosen.size
            yield chosen
        if limit < share and len(chosen.samples) < chosen.logged:
            return  # The page is full.


def _fill_step(
    file: BinaryIO, step: int, lines: list[_Line], room: int, whole: bool, most: int | None = None
) -> _Step:
    chosen = _Step(step, len(lines))
    for line in _extremes_first(lines)[:most]:
        view = sample_view(record_at(file, line.offset), whole=whole)
        if not chosen.add_if_fits(line.offset, view, room):
            break
    return chosen


def _extremes_first(lines: list[_Line]) -> list[_Line]:
    """Where only some of a step fit, those are its best, its worst and one that failed."""
    scored = [line for line in lines if line.reward is not None and math.isfinite(line.reward)]
    scored.sort(key=lambda line: line.reward or 0)
    failed = [line for line in lines if line.has_failed]
    return list(dict.fromkeys([*scored[-1:], *scored[:1], *failed[:1], *lines]))


def _telling_steps(run: Run, logged: Collection[int]) -> Iterator[int]:
    yield from (max(logged), min(logged))
    # A kind of warning that repeats must not crowd out the rest of the run.
    yield from {warning["kind"]: warning["step"] for warning in reversed(run.warnings)}.values()
    for key in _TELLING_METRICS:
        if series := run.metrics.get(key):  # A NaN counts as both the lowest and the highest.
            yield from series.steps[[series.values.argmin(), series.values.argmax()]].tolist()


def _coarse_first(steps: Sequence[int]) -> list[int]:
    """Orders steps so that any number of the first ones is spread over the whole run."""
    # Sorting by reversed bits puts the middle first, then the quarters, then the eighths.
    return [steps[place] for place in sorted(range(len(steps)), key=lambda n: f"{n:064b}"[::-1])]


def _notes_on_choice(
    run: Run, steps: list[dict[str, Any]], lines: dict[int, list[_Line]]
) -> Iterator[str]:
    shown = [sample for step in steps for sample in step["samples"]]
    if len(shown) < (logged := sum(map(len, lines.values()))):
        yield (
            f"{run.name}: the page holds {len(shown):,} of {counted(logged, 'sample')}, from "
            f"{len(steps):,} of {counted(len(lines), 'step')}. --sample-steps chooses others."
        )
    if cut := sum(sample["isCut"] for sample in shown):
        yield (
            f"{run.name}: in {counted(cut, 'sample')}, a long text has its middle left out. "
            "The steps in --sample-steps keep their texts whole."
        )
