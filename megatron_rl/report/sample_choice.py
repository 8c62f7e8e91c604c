"""Chooses the samples that fit on the page.

Every line is checked, but only its place in the file is kept. Those chosen are then read again.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from megatron_rl.metrics.files import SAMPLES_FILE, THUMBNAILS
from megatron_rl.report.curves import notable_steps
from megatron_rl.report.folder import Run
from megatron_rl.report.json_io import encode, line_at, number, open_log, read_lines
from megatron_rl.report.sample_view import check_sample, logged_outcome, sample_view
from megatron_rl.rows.image_marks import MARK
from megatron_rl.util.text import counted

_FEWEST_STEPS = 20  # Large steps give up samples, so that at least this many steps are shown.
_BYTES_AROUND_A_STEP = 200
# Where a line lacks `step_samples`, these counts of its step add up to it.
_PARTS_OF_A_STEP = ("experience_count", "filtered_count", "reward_failures")
_FIGURES = ("mean", "max", "min")


class _Line(NamedTuple):
    offset: int
    reward: float | None
    outcome: str
    step_samples: int | None
    thumbnails: tuple[str, ...]  # The digests of those that it has.


@dataclass
class _Step:
    """The chosen samples of one step. A prompt and label that several share is stored once."""

    step: int
    lines: list[_Line]  # All that were logged.
    size: int = _BYTES_AROUND_A_STEP
    samples: dict[int, dict[str, Any]] = field(default_factory=dict)  # By their offsets.
    tasks: list[dict[str, Any]] = field(default_factory=list)
    thumbnails: dict[str, str] = field(default_factory=dict)

    def add_if_fits(self, offset: int, view: dict[str, Any], room: int, file: BinaryIO) -> bool:
        thumbnails = self._new_thumbnails(view, file)
        task, is_new = view["task"], view["task"] not in self.tasks
        view = view | {"task": len(self.tasks) if is_new else self.tasks.index(task)}
        size = len(encode([view, task] if is_new else [view]))
        size += len(encode(thumbnails)) if thumbnails else 0
        if self.size + size > room:
            return False
        self.size, self.samples[offset] = self.size + size, view
        self.tasks += [task] if is_new else []
        self.thumbnails |= thumbnails
        return True

    def _new_thumbnails(self, view: dict[str, Any], file: BinaryIO) -> dict[str, str]:
        holders = {digest: line.offset for line in self.lines for digest in line.thumbnails}
        shown = set(MARK.findall(str(view))) if holders else set()
        wanted = sorted((shown & holders.keys()) - self.thumbnails.keys())
        return {digest: line_at(file, holders[digest])[THUMBNAILS][digest] for digest in wanted}

    def view(self, run: Run) -> dict[str, Any]:
        """The logged samples are only some of the step's, so its figures come from its metrics."""
        figures = {name: run.value(f"rollout/reward/{name}", self.step) for name in _FIGURES}
        return {
            "step": self.step,
            "logged": len(self.lines),
            "total": _step_size(run, self.step, self.lines),
            "rewards": {name: number(v) for name, v in figures.items() if v is not None},
            "failedShare": number(run.value("rollout/failed_ratio", self.step) or 0),
            "unscoredShare": number(run.value("rollout/unscored_ratio", self.step) or 0),
            "tasks": self.tasks,
            **({THUMBNAILS: self.thumbnails} if self.thumbnails else {}),
            "samples": [self.samples[offset] for offset in sorted(self.samples)],
        }


@dataclass(frozen=True)
class ChosenSamples:
    steps: list[dict[str, Any]]
    size: int
    notes: list[str]
    logged: list[list[int]]  # The first and the last step of each stretch that has samples.


def choose_samples(run: Run, room: int, asked_steps: Collection[int]) -> ChosenSamples:
    """Returns at most `room` bytes of samples. The steps asked for come first, and are not cut."""
    with open_log(run.folder / SAMPLES_FILE) as file:
        lines = _lines_by_step(file)
        steps = _everything(file, lines, room)
        if steps is None:
            steps = list(_selection(file, lines, room, run, asked_steps))
    views = [step.view(run) for step in sorted(steps, key=lambda step: step.step)]
    notes = [*_notes_on_choice(run, views, lines)]
    if absent := [str(step) for step in asked_steps if step not in lines]:
        notes.append(f"{run.name} has no samples at step {', '.join(absent)}.")
    return ChosenSamples(views, sum(step.size for step in steps), notes, _stretches(lines))


def _lines_by_step(file: BinaryIO) -> dict[int, list[_Line]]:
    lines = defaultdict(list)
    for offset, record in read_lines(file, check_sample):
        outcome, thumbnails = logged_outcome(record), tuple(record.get(THUMBNAILS) or ())
        line = _Line(offset, record.get("reward"), outcome, record.get("step_samples"), thumbnails)
        lines[record["step"]].append(line)
    return lines


def _stretches(steps: Collection[int]) -> list[list[int]]:
    firsts = sorted(step for step in steps if step - 1 not in steps)
    lasts = sorted(step for step in steps if step + 1 not in steps)
    return [list(ends) for ends in zip(firsts, lasts, strict=True)]


def _step_size(run: Run, step: int, lines: list[_Line]) -> int | None:
    """The settings come last, since a resumed run may have changed them."""
    parts = [run.value(f"experience_pipeline/{name}", step) for name in _PARTS_OF_A_STEP]
    sizes = (
        lines[0].step_samples or 0,
        sum(part or 0 for part in parts) if parts[0] is not None else 0,
        run.number("--grpo-prompts-per-step") * run.number("--grpo-group-size"),
    )
    return next((int(size) for size in sizes if len(lines) <= size < math.inf), None)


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
    notable = notable_steps(run, lines)
    # The notable steps take at most half of the room, so the rest of the run is seen too.
    share = room // min(len(lines), max(_FEWEST_STEPS, 2 * len(notable)))
    for step in dict.fromkeys([*asked, *notable, *_coarse_first(sorted(lines))]):
        if step not in lines:
            continue
        limit = room if step in asked else min(share, room)
        chosen = _fill_step(file, step, lines[step], limit, whole=step in asked)
        if not chosen.samples:  # One sample may be larger than a step's share.
            chosen = _fill_step(file, step, lines[step], room, whole=False, most=1)
        if chosen.samples:
            room -= chosen.size
            yield chosen
        if limit < share and len(chosen.samples) < len(chosen.lines):
            return  # The page is full.


def _fill_step(
    file: BinaryIO, step: int, lines: list[_Line], room: int, whole: bool, most: int | None = None
) -> _Step:
    chosen = _Step(step, lines)
    for line in _extremes_first(lines)[:most]:
        view = sample_view(line_at(file, line.offset), whole=whole)
        if not chosen.add_if_fits(line.offset, view, room, file):
            break
    return chosen


def _extremes_first(lines: list[_Line]) -> list[_Line]:
    """Where only some of a step fit, those are its best, its worst and one of each outcome."""
    scored = [line for line in lines if line.reward is not None and math.isfinite(line.reward)]
    scored.sort(key=lambda line: line.reward or 0)
    outcomes = {line.outcome: line for line in reversed(lines)}
    odd = [line for outcome, line in sorted(outcomes.items()) if outcome != "scored"]
    return list(dict.fromkeys([*scored[-1:], *scored[:1], *odd, *lines]))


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
            f"{run.name}: the page holds {len(shown):,} of {counted(logged, 'logged sample')}, "
            f"from {len(steps):,} of {counted(len(lines), 'step')}. --sample-steps chooses others."
        )
    if cut := sum(sample["isCut"] for sample in shown):
        yield (
            f"{run.name}: in {counted(cut, 'sample')}, a long text has its middle left out. "
            "The steps in --sample-steps keep their texts whole."
        )
