"""What the command makes of a run's files: whole, unfinished, saved again, or damaged."""

import codecs
import json
import math
import shutil
import subprocess
import sys

import pytest

from megatron_rl.cli import main
from megatron_rl.report.json_io import read_lines
from tests.report.runs import (
    curve_of,
    data_of,
    sample,
    step_metrics,
    warning,
    write_report,
    write_run,
)
from tests.support.paths import FIXTURES

LOGS = ["metrics.jsonl", "samples.jsonl", "warnings.jsonl"]


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", samples=[sample(1), sample(2)], warnings=[warning(2)])


@pytest.fixture
def refusal(tmp_path, capsys):
    def message(folder, page=tmp_path / "refused.html"):
        assert main(["report", str(folder), "-o", str(page)]) == 2
        assert not (tmp_path / "refused.html").exists()
        return capsys.readouterr().err

    return message


def test_the_command_does_not_import_torch(run):
    script = "import sys, megatron_rl.cli as c; sys.exit(c.main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "report", run, "-o", run / "r.html"], check=True)


@pytest.mark.parametrize(
    "save_again",
    [
        lambda content: codecs.BOM_UTF8 + content,
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: content + b"\n  \n",
        lambda content: content.rstrip(),
    ],
    ids=["bom", "crlf", "blank last lines", "no last newline"],
)
def test_files_that_an_editor_saved_read_like_clean_ones(run, save_again):
    clean = data_of(write_report(run))
    for path in run.iterdir():
        path.write_bytes(save_again(path.read_bytes()))
    assert data_of(write_report(run)) == clean


@pytest.mark.parametrize("start", [b"{", b'{"step": 4, "a": 0.', '{"a": "é'.encode()[:-1]])
def test_a_last_line_that_is_still_being_written_is_passed_over(run, start):
    whole = data_of(write_report(run))
    for name in LOGS:
        (run / name).write_bytes((run / name).read_bytes() + start)
    assert data_of(write_report(run)) == whole


def test_a_line_that_is_finished_during_the_reading_is_not_taken_for_two():
    lines = [b'{"step": 1}\n', b'{"step": 2, "a"', b": 3}\n"]
    assert list(read_lines(lines, lambda record: None)) == [(0, {"step": 1})]


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        *((name, b'{"step": 3, "a', "not valid JSON") for name in LOGS),
        ("metrics.jsonl", b"[3]", "'step' is a whole number"),
        ("metrics.jsonl", b'{"step": 3, "a": "high"}', "'a' must be a number"),
        ("metrics.jsonl", b'{"step": 3, "a": 1' + b"0" * 400 + b"}", "too large"),
        ("metrics.jsonl", b'{"step": 3, "\xe9": 1}', "not UTF-8"),
        ("metrics.jsonl", b"[" * 100_000, "recursion"),
        ("samples.jsonl", sample(1, version=2), "upgrade megatron-rl"),
        ("samples.jsonl", sample(1, reward="1"), "'reward' must be a number or null"),
        ("samples.jsonl", sample(1, prompt=["hello"]), "list of messages"),
        ("samples.jsonl", sample(1, conversations=[{"role": "user"}]), "lists of messages"),
        ("warnings.jsonl", warning(1) | {"version": 2}, "upgrade megatron-rl"),
        ("warnings.jsonl", warning(1, message=None), "'message' must be text, and is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_line_is_refused_by_its_file_and_number(run, refusal, name, line, cause):
    first, *rest = (run / name).read_bytes().splitlines(keepends=True)
    line = line if isinstance(line, bytes) else json.dumps(line).encode()
    (run / name).write_bytes(b"".join([first, line, b"\n", *rest]))
    message = refusal(run)
    assert f"{run / name}, line 2: " in message and cause in message


@pytest.mark.parametrize("content", [b'{"step": 1}\r{"step": 2}\r', b"step,reward"])
def test_a_file_of_another_form_is_not_taken_for_an_unfinished_line(run, refusal, content):
    (run / "metrics.jsonl").write_bytes(content)
    assert "line 1: not valid JSON" in refusal(run)


def test_two_runs_in_one_file_are_refused(tmp_path, refusal):
    run = write_run(tmp_path / "run", metrics=map(step_metrics, [1, 2, 1]))
    assert "line 3: step 1 follows step 2" in refusal(run)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("lr: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("lr: &a [*a]", "aliases"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 5_000}]", "aliases"),
    ],
    ids=["code", "endless aliases", "aliases of a long text"],
)
def test_settings_neither_run_code_nor_fill_the_memory(run, refusal, content, cause):
    (run / "config.yaml").write_text(content)
    message = refusal(run)
    assert str(run / "config.yaml") in message and cause in message


def test_what_is_no_run_is_refused(run, refusal):
    assert f"such as {run}" in refusal(run.parent)
    assert "does not exist" in refusal(run / "absent")
    assert "is not a folder" in refusal(run / "metrics.jsonl")


def test_the_page_replaces_no_file_of_a_run(run, refusal):
    before = {path: path.read_bytes() for path in run.iterdir()}
    for path in before:
        assert "must end in .html" in refusal(run, path)
    (run.parent / "report.html").symlink_to(run / "metrics.jsonl")
    write_report(run)
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_runs_get_names_that_tell_them_apart_and_count_once(tmp_path):
    a, b = (write_run(tmp_path / name / "run") for name in "ab")
    data = data_of(write_report(a, b, a))
    assert [run["name"] for run in data["runs"]] == ["a/run", "b/run"]


def test_values_that_are_not_finite_are_counted_apart_from_the_curve(tmp_path):
    values = [1.0, math.nan, 3.0, -math.inf]
    run = write_run(tmp_path / "run", metrics=[{"step": n, "a": v} for n, v in enumerate(values)])
    curve = curve_of(data_of(write_report(run)), "a")
    assert (curve["x"], curve["y"], curve["brokenSteps"]) == ([0, 2], [1, 3], [1, 3])
    assert curve["last"] == "-Infinity"


def test_the_loss_is_a_main_curve_only_where_a_run_is_supervised(run, tmp_path):
    def titles(folder):
        return [chart["title"] for chart in data_of(write_report(folder))["charts"]]

    metrics = [{"step": 1, "actor/grad_norm": 1, "actor/loss": 2, "eval/chat/loss": 3}]
    supervised = write_run(tmp_path / "supervised", metrics=metrics)
    assert titles(supervised) == ["Loss", "Held-out loss: chat", "Gradient norm"]
    assert titles(run)[:2] == ["Reward", "Evaluation reward: sums"] and "Loss" not in titles(run)


def test_time_is_split_by_phase_with_step_0_apart(run):
    timing = data_of(write_report(run))["runs"][0]["timing"]
    seconds = {phase["name"]: phase["seconds"] for phase in timing["phases"]}
    assert seconds == {"Generation": 18, "Training": 9, "Everything else": 3}
    assert (timing["seconds"], timing["firstEvaluation"], timing["overlaps"]) == (30, 9, False)


def test_phases_that_overlap_leave_no_negative_rest(tmp_path):
    metrics = [step_metrics(1) | {"time/step": 7.0}]
    run = write_run(tmp_path / "run", {"rl-generation-lag": 1}, metrics=metrics)
    timing = data_of(write_report(run))["runs"][0]["timing"]
    assert timing["overlaps"] and [phase["means"] for phase in timing["phases"]] == [[6], [3]]


def test_the_first_version_of_a_runs_logs_is_still_read(tmp_path):
    data = data_of(write_report(shutil.copytree(FIXTURES / "run_logs_v1", tmp_path / "run")))
    (run,) = data["runs"]
    assert [(one["step"], one["kind"]) for one in run["warnings"]] == [(19, "entropy_collapse")]
    assert json.dumps(run).count('"Shipping"') == 2
    assert curve_of(data, "rollout/reward/mean")["y"] == [0.8125]
