"""Says how a run ended. Where the run did not record it, this says only what its logs show."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megatron_rl.report.folder import Run, Series
from megatron_rl.util.secrets import masked
from megatron_rl.util.text import counted

_LONGEST_MESSAGE = 4_000
_MOST_NAMED_METRICS = 3
_HEADLINES = {
    "running": "Still running, or killed outright, after {}",
    "finished": "Finished at {}",
    "stopped": "Stopped after {}",
    "diverged": "Diverged after {}",
    "failed": "Failed after {}",
}
_FAILURE_COUNT = re.compile(r"(experience_pipeline|eval/(.+))/reward_failures")
_ATTEMPT_COUNTS = ("experience_count", "filtered_count", "unscored")
_TONES = {"finished": "good", "diverged": "bad", "failed": "bad"}


@dataclass(frozen=True)
class RunEnding:
    state: str  # One of status.json's, or "unknown".
    tone: str  # "good", "plain", "warn" or "bad"
    headline: str
    message: str  # The run's own words.
    findings: list[str]  # What the logs add.


def ending_of(run: Run, last_sampled_step: int) -> RunEnding:
    status, logged = run.status, run.last_step or 0
    broken = list(_broken_metrics(run))
    findings = [*broken, *_samples_without_score(run)]
    # A release that writes no status may have resumed the run, and left this one behind.
    if status is None or (status["state"] in ("finished", "stopped") and status["step"] < logged):
        steps = int(run.number("--train-iters"))
        state, message, step = "unknown", "", logged
        headline = f"The logs end at {_place(step, steps)}; how the run ended is not recorded"
        tone = "plain" if 0 < steps <= step else "warn"
    else:
        state, message = status["state"], masked(status.get("message") or "")
        step = max(status["step"], logged) if state == "running" else status["step"]
        headline = _HEADLINES[state].format(_place(step, status.get("steps")))
        tone = _TONES.get(state, "warn")
    if last_sampled_step > max(step, logged) and state != "running":
        findings.insert(0, f"Step {last_sampled_step:,} has samples, but had not finished.")
    if tone == "good" and (findings or run.warnings):
        tone = "plain"
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[:_LONGEST_MESSAGE]}…"
    return RunEnding(state, "bad" if broken else tone, headline, message, findings)


def _place(step: int, steps: int | None) -> str:
    return f"step {step:,} of {steps:,}" if steps else f"step {step:,}"


def _broken_metrics(run: Run) -> Iterator[str]:
    firsts = sorted(
        (int(steps[0]), key)
        for key, series in run.metrics.items()
        if len(steps := series.broken_steps())
    )
    if firsts:
        names = ", ".join(key for _, key in firsts[:_MOST_NAMED_METRICS])
        rest = f" and {more} more" if (more := len(firsts[_MOST_NAMED_METRICS:])) else ""
        yield f"NaN or infinite, first at step {firsts[0][0]:,}: {names}{rest}."


def _samples_without_score(run: Run) -> Iterator[str]:
    counts = filter(None, map(_FAILURE_COUNT.fullmatch, run.metrics))
    for found in sorted(counts, key=lambda found: found[2] or ""):
        failures, unscored = run.metrics[found[0]], run.metrics.get(f"{found[1]}/unscored")
        # The releases that logged no `unscored` left every failure out of the mean.
        is_in_mean = np.isin(failures.steps, unscored.steps if unscored else [])
        failed, dropped = _total(failures[is_in_mean]), _total(failures[~is_in_mean])
        where = f"In the evaluations on {found[2]}" if found[2] else "In training"
        lacking = {"failed": failed, "could not be scored": _total(unscored) if unscored else 0}
        attempts = 0 if found[2] else _attempts(run, failures.steps[is_in_mean])
        if parts := [
            f"{counted(count, 'sample')} {words}" for words, count in lacking.items() if count
        ]:
            yield f"{where}, {' and '.join(parts)}{f', of {attempts:,}' if attempts else ''}."
        if dropped:
            yield f"{where}, the mean leaves out {counted(dropped, 'sample')} that got no reward."


def _attempts(run: Run, steps: np.ndarray) -> int:
    parts = [run.metrics.get(f"experience_pipeline/{name}") for name in _ATTEMPT_COUNTS]
    counts = [_total(part[np.isin(part.steps, steps)]) for part in parts if part]
    return sum(counts) if all(parts) else 0


def _total(counts: Series) -> int:
    return sum(map(int, counts.finite().values))
