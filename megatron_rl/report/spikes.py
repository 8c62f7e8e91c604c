"""Finds the steps that stand out, which are the ones that a reader clicks on."""

from collections.abc import Collection, Iterator
from itertools import chain, islice, zip_longest

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from megatron_rl.report.folder import Run, Series

MOST_TELLING_STEPS = 100
_NEIGHBOURS = 15  # On each side of a step.
_SPIKE_SIZE = 9  # In median deviations, which is about six standard ones.
# The samples of the step where one of these is at its lowest or highest are worth a look.
_TELLING_METRICS = ("rollout/reward/mean", "rollout/response_length/mean", "actor/grad_norm")


def spike_steps(series: Series) -> np.ndarray:
    """Returns the steps whose values lie far from those of their neighbours, the furthest first."""
    finite = series.finite()
    if len(finite) <= _NEIGHBOURS:
        return finite.steps[:0]
    values = finite.values / max(np.abs(finite.values).max(), 1)  # Differences stay finite.
    windows = sliding_window_view(np.pad(values, _NEIGHBOURS, "reflect"), 2 * _NEIGHBOURS + 1)
    distances = np.abs(values - np.median(windows, axis=1))
    # Along a smooth slope each value is its window's median, so the slope counts as noise too.
    noise = max(np.median(distances), np.median(np.abs(np.diff(values))))
    order = np.argsort(-distances, kind="stable")
    return finite.steps[order[distances[order] > _SPIKE_SIZE * noise]]


def telling_steps(run: Run, logged: Collection[int]) -> list[int]:
    """Returns those of the `logged` steps whose samples matter most, in that order."""
    # A kind of warning that repeats must not crowd out the rest of the run.
    warned = {warning["kind"]: warning["step"] for warning in reversed(run.warnings)}
    # The metrics take turns, for the same reason.
    queues = [[step for step in queue.tolist() if step in logged] for queue in _queues(run)]
    steps = chain((max(logged), min(logged)), warned.values(), *zip_longest(*queues))
    distinct = dict.fromkeys(step for step in steps if step in logged)
    return list(islice(distinct, MOST_TELLING_STEPS))


def _queues(run: Run) -> Iterator[np.ndarray]:
    for key in _TELLING_METRICS:
        if key in run.metrics and (finite := run.metrics[key].finite()):
            yield finite.steps[[finite.values.argmax(), finite.values.argmin()]]
    for key, series in run.metrics.items():
        is_broken = ~np.isfinite(series.values)
        is_first = is_broken & np.diff(is_broken, prepend=False)
        yield np.concatenate([series.steps[is_first], series.steps[is_broken & ~is_first]])
        # The spikes of a phase's time are those of the step's, or too small to matter.
        if key == "time/step" or not key.startswith(("time/", "perf/")):
            yield spike_steps(series)
