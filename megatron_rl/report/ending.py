"""Says how a run ended. Where the run did not record it, this says only what its logs show."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megatron_rl.report.folder import Run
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
_TONES = {"finished": "good", "diverged": "bad", "failed": "bad"}


@dataclass(frozen=True)
class Ending:
    state: str  # One of status.json's, or "unknown".
    tone: str  # "good", "plain", "warn" or "bad"
    headline: str
    message: str  # The run's own words.
    findings: list[str]  # What the logs add.


def ending_of(run: Run, last_sampled_step: int) -> Ending:
    status, logged = run.status, run.last_step or 0
    broken = list(_broken_metrics(run))
    findings = [*broken, *_lost_samples(run)]
    # A release that writes no status may have resumed the run, and left this one behind.
    if status is None or (status["state"] in ("finished", "stopped") and status["step"] < logged):
        steps = int(run.number("--train-iters"))
        state, message, step = "unknown", "", logged
        headline = f"The logs end at {_place(step, steps)}; how the run ended is not recorded"
        tone = "plain" if 0 < steps <= step else "warn"
    else:
        state, message = status["state"], status.get("message") or ""
        step = max(status["step"], logged) if state == "running" else status["step"]
        headline = _HEADLINES[state].format(_place(step, status.get("steps")))
        tone = _TONES.get(state, "warn")
    if last_sampled_step > max(step, logged) and state != "running":
        findings.insert(0, f"Step {last_sampled_step:,} has samples, but had not finished.")
    if tone == "good" and (findings or run.warnings):
        tone = "plain"
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[:_LONGEST_MESSAGE]}…"
    return Ending(state, "bad" if broken else tone, headline, message, findings)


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


def _lost_samples(run: Run) -> Iterator[str]:
    if failed := _total(run, "failed"):
        yield f"{counted(failed, 'training sample')} failed, and got the failure reward."
    if unscored := _total(run, "unscored"):
        yield f"{counted(unscored, 'training sample')} could not be scored."
    if dropped := _total(run, "reward_failures", unless="failed"):
        yield f"The reward curve leaves out {counted(dropped, 'sample')} that got no reward."


def _total(run: Run, name: str, unless: str = "") -> int:
    """Sums a count over the steps that lack the count `unless`, which took its place."""
    series, other = (run.metrics.get(f"experience_pipeline/{key}") for key in (name, unless))
    if not series:
        return 0
    series = series[~np.isin(series.steps, other.steps)] if other else series
    return sum(map(int, series.finite().values))
