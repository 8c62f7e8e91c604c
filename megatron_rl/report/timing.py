"""Works out where each step's time went, from the `time/` metrics."""

from typing import Any

import numpy as np

from megatron_rl.report.curves import window_means
from megatron_rl.report.encoding import number, numbers
from megatron_rl.report.folder import Run, Series

MOST_BARS = 100
_WHOLE_STEP = "time/step"
# The phases in the order of a step. Any other `time/` key follows them under its own name.
_PHASE_NAMES = {
    "time/sync_weight": "Weight sync",
    "time/rollout": "Generation",
    "time/reward": "Rewards",
    "time/train": "Training",
    "time/save_checkpoint": "Saving",
    "time/eval": "Evaluation",
}


def timing(run: Run) -> dict[str, Any] | None:
    """Returns nothing until a step has finished. Step 0 only evaluates, so it stands apart."""
    whole = run.metrics[_WHOLE_STEP].finite() if _WHOLE_STEP in run.metrics else None
    if not whole:
        return None
    window = -(-len(whole) // MOST_BARS)
    firsts = whole.steps[::window]
    return {
        "steps": len(whole),
        "seconds": number(whole.values.sum()),
        "window": window,
        "firstSteps": firsts.tolist(),
        "lastSteps": np.maximum.reduceat(whole.steps, np.arange(0, len(whole), window)).tolist(),
        "stepMeans": numbers(window_means(whole.values, window)),
        "slowest": _slowest(whole),
        "phases": [
            {
                "key": key,
                "name": _PHASE_NAMES.get(key, key) or "Everything else",
                "seconds": number(seconds.sum()),
                "means": numbers(window_means(seconds, window)),
            }
            for key, seconds in _phases(run, whole).items()
            if seconds.any()
        ],
        "overlaps": run.settings.get("--rl-generation-lag", "0") != "0",
        "firstEvaluation": _first_evaluation(run),
    }


def _phases(run: Run, whole: Series) -> dict[str, np.ndarray]:
    """Returns each phase's seconds in each step. What no phase accounts for has an empty key."""
    keys = [key for key in run.metrics if key.startswith("time/") and key != _WHOLE_STEP]
    ordered = dict.fromkeys([*(key for key in _PHASE_NAMES if key in keys), *keys])
    phases = {key: _at_steps(run.metrics[key].finite(), whole.steps) for key in ordered}
    return phases | {"": np.maximum(whole.values - sum(phases.values()), 0)}


def _at_steps(series: Series, steps: np.ndarray) -> np.ndarray:
    seconds = np.zeros(len(steps))
    seconds[np.isin(steps, series.steps)] = series.values[np.isin(series.steps, steps)]
    return seconds


def _slowest(whole: Series) -> dict[str, Any]:
    place = whole.values.argmax()
    return {"step": int(whole.steps[place]), "seconds": number(whole.values[place])}


def _first_evaluation(run: Run) -> float | str | None:
    series = run.metrics.get("time/eval")
    return number(series.values[0]) if series and series.steps[0] == 0 else None
