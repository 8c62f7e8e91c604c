"""A long run makes a small page, which keeps what stands out and says what it left out."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import report as benchmark
from megatron_rl.report import curves
from megatron_rl.report.curves import spike_steps
from megatron_rl.report.folder import Series
from tests.report.runs import (
    curve_of,
    data_of,
    sample,
    warning,
    write_long_run,
    write_report,
    write_run,
)


def samples_by_step(report):
    return {step["step"]: step["samples"] for step in data_of(report)["runs"][0]["sampleSteps"]}


@pytest.mark.long
def test_10_000_steps_stay_under_15_mb_and_keep_their_spikes(tmp_path, capsys):
    run = benchmark.write_run(tmp_path / "run", 10_000, sample_interval=25)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    for step, value in {1234: 500.0, 1235: -500.0, 7777: math.nan}.items():
        rows[step - 1]["actor/grad_norm"] = value
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    report = write_report(run)
    assert report.stat().st_size < 15e6 < (run / "samples.jsonl").stat().st_size
    data = data_of(report)
    curve = curve_of(data, "actor/grad_norm")
    points = dict(zip(curve["x"], curve["y"], strict=True))
    assert len(points) <= 2000 and {1, 10_000} <= points.keys()
    assert (points[1234], points[1235], curve["brokenSteps"]) == (500, -500, [7777])
    steps = list(samples_by_step(report))
    assert (steps[0], steps[-1]) == (25, 10_000) and np.diff(steps).max() <= 200

    notes, printed = data["curveNotes"] + data["runs"][0]["sampleNotes"], capsys.readouterr().out
    assert "thinned" in notes[0] and "of 6,400 logged samples" in notes[1] and "middle" in notes[2]
    assert all(note in printed for note in notes)


def test_a_short_run_loses_nothing(tmp_path, capsys):
    run = write_run(tmp_path / "run", samples=[sample(1, response="long " * 20_000)])
    (shown,) = samples_by_step(write_report(run))[1]
    assert shown["segments"][0][0]["content"] == "long " * 20_000
    assert "note:" not in capsys.readouterr().out


def test_many_runs_share_the_points_of_one_page(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "MOST_POINTS_A_PAGE", 1500)
    metrics = [{"step": step, "a": math.sin(step)} for step in range(1000)]
    runs = [write_run(tmp_path / name, metrics=metrics) for name in "abc"]
    (chart,) = data_of(write_report(*runs))["charts"]
    assert 1000 < sum(len(curve["x"]) for curve in chart["curves"]) <= 1500


def test_one_nan_is_still_marked_beside_a_long_stretch_of_them(tmp_path):
    broken = {5, 7001, *range(1000, 6000)}
    metrics = [{"step": n, "a": math.nan if n in broken else 1} for n in range(8000)]
    curve = curve_of(data_of(write_report(write_run(tmp_path / "run", metrics=metrics))), "a")
    assert curve["brokenCount"] == 5002 and len(curve["brokenSteps"]) <= 500
    assert {5, 7001} <= set(curve["brokenSteps"])


def test_warnings_spikes_and_the_user_choose_steps(tmp_path, little_room, capsys):
    run = write_run(
        tmp_path / "run",
        metrics=[{"step": step, "actor/grad_norm": 1 + (step == 111)} for step in range(1, 301)],
        samples=[sample(step, response="x" * 20_000) for step in range(1, 301)],
        warnings=[warning(77)],
    )
    steps = samples_by_step(write_report(run, "--sample-steps", 203, 999))
    assert {1, 77, 111, 203, 300} <= steps.keys() and len(steps) < 70
    assert [step for step, (shown,) in steps.items() if not shown["isCut"]] == [203]
    assert "no samples at step 999" in capsys.readouterr().out


def test_spikes_and_values_that_are_not_finite_all_keep_their_samples(tmp_path, little_room):
    odd = {211: math.nan, 437: 90.0, 1001: 7.0, 1203: -5.0, 1777: math.inf, 1778: math.nan}
    steps = list(samples_by_step(write_report(write_long_run(tmp_path / "run", odd, 2000))))
    assert odd.keys() <= set(steps) and len(steps) < 500 and np.diff(steps).max() <= 8


def test_many_spikes_leave_room_for_the_rest_of_the_run(tmp_path, little_room):
    metrics = [
        {"step": n, "a": 9 * (n < 700 and n % 5 == 0), "b": int(n == 901)} for n in range(2000)
    ]
    samples = [sample(step, index, response="x" * 900) for step in range(2000) for index in (0, 1)]
    report = write_report(write_run(tmp_path / "run", metrics=metrics, samples=samples))
    steps = list(samples_by_step(report))
    assert 901 in steps and np.diff(steps).max() <= 32


@given(st.lists(st.floats(), min_size=1, max_size=80))
def test_a_spike_is_always_a_finite_value_of_the_curve(values):
    series = Series(np.arange(len(values)), np.array(values))
    with np.errstate(over="raise", invalid="raise"):
        assert set(spike_steps(series)) <= set(series.finite().steps)


def test_neither_noise_nor_a_schedule_has_spikes():
    steps = np.arange(5000)
    for values in (np.random.default_rng(0).normal(size=5000), np.cos(steps / 1600), 0 * steps):
        assert not len(spike_steps(Series(steps, values)))


def test_a_large_step_keeps_its_best_its_worst_and_each_outcome(tmp_path, little_room):
    odd = {50: {"reward": 9.0}, 60: {"reward": -9.0}, 70: {"finish_reason": "failed"}}
    odd |= {71: {"outcome": "unscorable", "reward": None}, 72: {"outcome": "truncated"}}
    samples = [
        sample(step, index, response="x" * 3000, **odd.get(index, {}))
        for step in range(1, 26)
        for index in range(80)
    ]
    steps = samples_by_step(write_report(write_run(tmp_path / "run", samples=samples)))
    assert len(steps) >= 20 and odd.keys() <= {shown["index"] for shown in steps[25]}


def test_an_episode_larger_than_the_page_is_shown_cut(tmp_path, little_room):
    turns = [{"role": "tool", "content": "x" * 10_000}] * 200
    run = write_run(tmp_path / "run", samples=[sample(1, conversations=[turns])])
    (shown,) = samples_by_step(write_report(run))[1]
    assert len(shown["segments"][0]) == 200
    assert "leaves out 9,800 characters" in shown["segments"][0][0]["content"]
