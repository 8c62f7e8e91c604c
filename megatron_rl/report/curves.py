"""Turns metrics into charts: their order, their points, their spikes, and each step's time."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, zip_longest
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from megatron_rl.report.folder import Run, Series
from megatron_rl.report.json_io import number, numbers

MOST_POINTS_A_CURVE = 2_000
MOST_POINTS_A_PAGE = 250_000
_FEWEST_POINTS_A_CURVE = 50
_TREND_POINTS = 100
_MOST_MARKED_SPIKES = 20
_SHORTEST_TREND_WINDOW = 4

# The charts that the page opens with, in order. A title may use the groups of its pattern.
_MAIN_CHARTS = {
    r"rollout/reward/mean": "Reward",
    r"rollout/failed_ratio": "Share that failed",
    r"rollout/unscored_ratio": "Share that could not be scored",
    r"experience_pipeline/reward_failures": "Samples without a reward",
    r"task/([^/]+)/reward/mean": r"Reward: \1",
    r"task/([^/]+)/failed_ratio": r"Share that failed: \1",
    r"task/([^/]+)/unscored_ratio": r"Share that could not be scored: \1",
    r"task/([^/]+)/response_length/mean": r"Response length: \1",
    r"task/([^/]+)/passed_over_ratio": r"Share of the prompts passed over: \1",
    r"rollout/passed_over_ratio": "Share of the prompts passed over",
    r"actor/loss": "Loss",
    r"eval/(.+)/reward/mean@\d+": r"Evaluation reward: \1",
    r"eval/(.+)/reward_failures": r"Failed in evaluation: \1",
    r"eval/(.+)/unscored": r"Not scored in evaluation: \1",
    r"eval/(.+)/loss": r"Held-out loss: \1",
    r"rollout/episode_restarts": "Restarted episodes",
    r"rollout/tool_errors": "Failed tool calls",
    r"critic/explained_variance": "Explained variance of the critic",
    r"critic/value_loss": "Value loss",
    r"critic/grad_norm": "Gradient norm of the critic",
    r"critic/kl/mean": "KL to the reference, in the reward",
    r"actor/teacher_kl": "KL to the teacher",
    r"rollout/response_length/mean": "Response length",
    r"rollout/truncated_ratio": "Truncated responses",
    r"rollout/turns/mean": "Turns in an episode",
    r"actor/(?:usual/)?entropy": "Entropy",
    r"actor/grad_norm": "Gradient norm",
    r"actor/(?:usual/)?rollout_logprob_diff": "Log-prob difference",
    r"actor/fresh_logprob_diff": "Log-prob difference of fresh tokens",
    r"rollout/staleness/mean": "Staleness of trained tokens, in steps",
    r"actor/(?:usual/)?kl_loss": "KL to the reference",
    r"actor/expert/nll": "NLL of the demonstrations",
    r"actor/expert/entropy": "Entropy on the demonstrations",
    r"actor/lr": "Learning rate",
    r"time/step": "Seconds a step",
}
# A count of faults is a main chart only where there were some.
_FAULT_COUNT = re.compile(
    r".+/(failed_ratio|unscored(_ratio)?|reward_failures|episode_restarts|tool_errors)"
)
_KL = re.compile(r"actor/(?:usual/)?(kl_loss|ppo_kl)")

MOST_NOTABLE_STEPS = 100
_NEIGHBOURS = 15  # On each side of a step.
_SPIKE_SIZE = 9  # In median deviations, which is about six standard ones.
# The samples of the step where one of these is at its lowest or highest are worth a look.
_NOTABLE_METRICS = ("rollout/reward/mean", "rollout/response_length/mean", "actor/grad_norm")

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


def points_a_curve(runs: Sequence[Run]) -> int:
    """Returns the most points that a curve may keep, so that all of them fit on the page."""
    lengths = np.array([len(series) for run in runs for series in run.metrics.values()])
    limit = MOST_POINTS_A_CURVE
    while limit > _FEWEST_POINTS_A_CURVE and np.minimum(lengths, limit).sum() > MOST_POINTS_A_PAGE:
        limit = max(limit // 2, _FEWEST_POINTS_A_CURVE)
    return limit


def thinning_notes(runs: Sequence[Run], limit: int) -> list[str]:
    longest = max((len(series) for run in runs for series in run.metrics.values()), default=0)
    if longest <= limit:
        return []
    return [
        f"Curves of up to {longest:,} points are thinned to at most {limit:,}. Each stretch of "
        "steps keeps its lowest and its highest value, so spikes remain."
    ]


def charts(runs: Sequence[Run], limit: int) -> list[dict[str, Any]]:
    """Returns a chart for each metric, with a curve for each run that has it.

    The main charts come first, and they alone have a title.
    """
    keys = sorted({key for run in runs for key in run.metrics if _has_curve(run, key)})
    titles = {key: title for key, title in _main_titles(keys).items() if _is_informative(key, runs)}
    return [
        {
            "key": key,
            "title": titles.get(key),
            "curves": [
                {"run": place, **_curve(run.metrics[key], limit)}
                for place, run in enumerate(runs)
                if _has_curve(run, key)
            ],
        }
        for key in dict.fromkeys([*titles, *keys])
    ]


def thin(series: Series, limit: int) -> Series:
    """Keeps both ends, and the lowest and the highest value of each stretch of steps."""
    if len(series) <= limit:
        return series
    kept = [0, len(series) - 1]
    for stretch in np.array_split(np.arange(len(series)), limit // 2 - 1):
        values = series.values[stretch]
        kept += [stretch[values.argmin()], stretch[values.argmax()]]
    return series[np.unique(kept)]


def window_means(values: np.ndarray, window: int) -> np.ndarray:
    """Returns the mean of each `window` values in turn. The last window may be shorter."""
    starts = np.arange(0, len(values), window)
    sizes = np.diff(starts, append=len(values))
    # Dividing first keeps a sum of huge values finite.
    return np.add.reduceat(values / np.repeat(sizes, sizes), starts)


def _main_titles(keys: Sequence[str]) -> dict[str, str]:
    main = [
        (found, title)
        for pattern, title in _MAIN_CHARTS.items()
        for key in keys
        if (found := re.fullmatch(pattern, key))
    ]
    # An evaluation's charts stay together, so that its failures are beside its reward.
    subjects = [found.groups() or found[0] for found, _ in main]
    order = sorted(zip(map(subjects.index, subjects), main, strict=True), key=itemgetter(0))
    return {found[0]: found.expand(title) for _, (found, title) in order}


def _has_curve(run: Run, key: str) -> bool:
    """A run logs zeros for a KL that it never computed, which would read as no drift at all."""
    if key not in run.metrics:
        return False
    if not (kl := _KL.fullmatch(key)) or run.metrics[key].values.any():
        return True
    return kl[1] == "kl_loss" and run.number("--grpo-kl-beta") > 0


def _is_informative(key: str, runs: Sequence[Run]) -> bool:
    curves = [run.metrics[key].values for run in runs if key in run.metrics]
    if key == "actor/loss":  # A policy's loss stays near 0.
        return any(map(_is_supervised, runs))
    if key == "experience_pipeline/reward_failures":  # Older logs have no shares.
        curves = [run.metrics[key].values for run in runs if _has_only_count(run, key)]
    if key == "rollout/staleness/mean":
        return any(values.any() for values in curves)
    if key == "actor/lr":
        return any(len(np.unique(values)) > 1 for values in curves)
    return not _FAULT_COUNT.fullmatch(key) or any(values.any() for values in curves)


def _has_only_count(run: Run, key: str) -> bool:
    return len(run.metrics.get(key, ())) > len(run.metrics.get("rollout/failed_ratio", ()))


def _is_supervised(run: Run) -> bool:
    return "actor/loss" in run.metrics and "rollout/response_length/mean" not in run.metrics


def _curve(series: Series, limit: int) -> dict[str, Any]:
    finite, broken = series.finite(), series.broken_steps()
    shown, trend = thin(finite, limit), _trend(finite, min(_TREND_POINTS, limit // 4))
    return {
        "x": shown.steps.tolist(),
        "y": numbers(shown.values.tolist()),
        "last": number(series.values[-1]),
        "trend": trend,
        "spikes": spike_steps(finite)[:_MOST_MARKED_SPIKES].tolist() if trend else [],
        "brokenCount": len(broken),
        "brokenSteps": _spread_out(broken, limit // 4).tolist(),
    }


def _trend(series: Series, points: int) -> dict[str, Any] | None:
    """A long curve is mostly noise to the eye, so the page draws its means over it."""
    if len(series) <= _TREND_POINTS:
        return None
    window = max(-(-len(series) // points), _SHORTEST_TREND_WINDOW)
    return {
        "window": window,
        "x": numbers(window_means(series.steps, window)),
        "y": numbers(window_means(series.values, window)),
    }


def _spread_out(steps: np.ndarray, limit: int) -> np.ndarray:
    """Keeps the first step of each stretch, so that one that lies alone is never lost."""
    if len(steps) <= limit:
        return steps
    stretches = (steps - steps[0]) // ((steps[-1] - steps[0]) // limit + 1)
    return steps[np.unique(stretches, return_index=True)[1]]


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


def notable_steps(run: Run, logged: Collection[int]) -> list[int]:
    """Returns those of the `logged` steps whose samples matter most, in that order."""
    # A kind of warning that repeats must not crowd out the rest of the run.
    warned = {warning["kind"]: warning["step"] for warning in reversed(run.warnings)}
    # The metrics take turns, for the same reason.
    queues = [[step for step in queue.tolist() if step in logged] for queue in _queues(run)]
    steps = chain((max(logged), min(logged)), warned.values(), *zip_longest(*queues))
    distinct = dict.fromkeys(step for step in steps if step in logged)
    return list(islice(distinct, MOST_NOTABLE_STEPS))


def _queues(run: Run) -> Iterator[np.ndarray]:
    for key in _NOTABLE_METRICS:
        if key in run.metrics and (finite := run.metrics[key].finite()):
            yield finite.steps[[finite.values.argmax(), finite.values.argmin()]]
    for key, series in run.metrics.items():
        is_broken = ~np.isfinite(series.values)
        is_first = is_broken & np.diff(is_broken, prepend=False)
        yield np.concatenate([series.steps[is_first], series.steps[is_broken & ~is_first]])
        # The spikes of a phase's time are those of the step's, or too small to matter.
        if key == "time/step" or not key.startswith(("time/", "perf/")):
            yield spike_steps(series)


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
