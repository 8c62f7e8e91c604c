"""What a page claims about a run: how it ended, which curves it has, and what its samples are."""

import json
import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.cli import main
from megatron_rl.report.folder import short_labels
from megatron_rl.util import secrets
from tests.report.runs import (
    PROMPT,
    data_of,
    sample,
    step_metrics,
    warning,
    write_report,
    write_run,
    write_status,
)
from tests.support.paths import FIXTURES
from tests.support.runs import read_lines


def view_of(folder):
    return data_of(write_report(folder))["runs"][0]


def shown_sample(tmp_path, **fields):
    (step,) = view_of(write_run(tmp_path / "run", samples=[sample(1, **fields)]))["sampleSteps"]
    return step["samples"][0] | step["tasks"][0]


@pytest.mark.parametrize(
    ("state", "step", "headline", "tone"),
    [
        ("finished", 3, "Finished at step 3 of 10", "good"),
        ("stopped", 3, "Stopped after step 3 of 10", "warn"),
        ("diverged", 3, "Diverged after step 3 of 10", "bad"),
        ("failed", 3, "Failed after step 3 of 10", "bad"),
        ("running", 0, "Still running, or killed outright, after step 3 of 10", "warn"),
        ("finished", 2, "The logs end at step 3; how the run ended is not recorded", "warn"),
    ],
)
def test_the_page_and_the_command_say_how_a_run_ended(
    tmp_path, capsys, state, step, headline, tone
):
    ending = view_of(write_status(write_run(tmp_path / "run"), state, step))["ending"]
    assert (ending["headline"], ending["tone"]) == (headline, tone)
    assert capsys.readouterr().out.startswith(f"run: {headline}\n")


@pytest.mark.parametrize(("steps", "tone"), [(3, "plain"), (40, "warn"), ("many", "warn")])
def test_a_run_without_a_status_is_never_said_to_have_gone_well(tmp_path, steps, tone):
    ending = view_of(write_run(tmp_path / "run", {"train-iters": steps}))["ending"]
    assert "not recorded" in ending["headline"] and ending["tone"] == tone


def test_a_run_that_failed_before_it_logged_anything_has_a_page(tmp_path, capsys):
    (tmp_path / "run").mkdir()
    write_report(write_status(tmp_path / "run", "failed", 0, message="no \x1b[2Jmodel\nmore"))
    assert "Failed after step 0 of 10\n  no \\x1b[2Jmodel\n" in capsys.readouterr().out


def test_a_finished_run_still_shows_what_went_wrong(tmp_path):
    """Step 2 is of a release that left failures out of its means."""
    counts = [{"reward_failures": 19}, {"reward_failures": 5, "unscored": 1}]
    metrics = [
        step_metrics(step) | {f"experience_pipeline/{name}": n for name, n in own.items()}
        for step, own in enumerate(counts, 2)
    ]
    metrics[0] |= {"eval/a/b/reward_failures": 7}
    metrics[1] |= {"eval/a/b/reward_failures": 0, "eval/a/b/unscored": 2}
    metrics[1]["actor/grad_norm"] = math.inf
    run = write_status(write_run(tmp_path / "run", metrics=metrics), "finished")
    ending = view_of(run)["ending"]
    assert ending["tone"] == "bad" and ending["findings"] == [
        "NaN or infinite, first at step 3: actor/grad_norm.",
        "In training, 5 samples failed and 1 sample could not be scored.",
        "In training, the mean leaves out 19 samples that got no reward.",
        "In the evaluations on a/b, 2 samples could not be scored.",
        "In the evaluations on a/b, the mean leaves out 7 samples that got no reward.",
    ]
    warned = write_status(write_run(tmp_path / "warned", warnings=[warning(1)]), "finished")
    assert view_of(warned)["ending"]["tone"] == "plain"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "upgrade megatron-rl"),
        ({"state": "fine"}, "'state' must be one of running, "),
        ({"step": None}, "'step' is a whole number"),
        ({"message": 3}, "'message' must be text"),
        (None, "not valid JSON"),
    ],
)
def test_a_damaged_status_is_refused(tmp_path, capsys, change, cause):
    path = write_status(write_run(tmp_path / "run"), "failed") / "status.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else "{")
    assert main(["report", str(path.parent), "-o", str(tmp_path / "page.html")]) == 2
    message = capsys.readouterr().err
    assert str(path) in message and cause in message


def test_only_runs_with_a_kl_term_have_its_curve(tmp_path):
    def run(name, beta, value):
        kl = {"actor/kl_loss": value, "actor/usual/kl_loss": value, "actor/ppo_kl": 0.0}
        return write_run(tmp_path / name, {"grpo-kl-beta": beta}, metrics=[{"step": 1, **kl}])

    def kl_curves(*runs):
        charts = [one for one in data_of(write_report(*runs))["charts"] if "kl" in one["key"]]
        return [[curve["run"] for curve in chart["curves"]] for chart in charts]

    runs = run("none", 0.0, 0.0), run("just begun", 0.1, 0.0), run("resumed without", 0.0, 0.3)
    assert kl_curves(*runs) == [[1, 2], [1, 2]]
    assert kl_curves(shutil.copytree(FIXTURES / "run_logs_v1", tmp_path / "old")) == []


def main_keys(folder, metrics):
    data = data_of(write_report(write_run(folder, metrics=[{"step": 1, **metrics}])))
    return [chart["key"] for chart in data["charts"] if chart["title"]]


def test_failures_are_drawn_beside_their_reward_where_there_were_some(tmp_path):
    shown = ["rollout/reward/mean", "rollout/failed_ratio"]
    shown += ["eval/a/reward/mean@1", "eval/a/unscored"]
    shown += ["eval/b/reward/mean@1", "eval/b/reward_failures", "rollout/episode_restarts"]
    zeros = ["rollout/unscored_ratio", "eval/a/reward_failures", "eval/b/unscored"]
    count = "experience_pipeline/reward_failures"
    metrics = dict.fromkeys([count, *shown], 1) | dict.fromkeys(zeros, 0)
    assert main_keys(tmp_path / "run", metrics) == shown
    assert main_keys(tmp_path / "old", {count: 1, shown[0]: 1}) == [shown[0], count]


def test_a_cut_through_a_secret_leaves_none_of_it(tmp_path, little_room, monkeypatch):
    monkeypatch.setattr(secrets, "_held", ())
    secret = "Zq8vK3mWx7Lp2Rt9"
    text = f"{'.' * 3988}{secret}{'.' * 600_000}"  # Both cuts fall after 4,000 characters.
    settings = {"rm-url": f"http://localhost/score?api_key={secret}"}
    run = write_run(tmp_path / "run", settings, samples=[sample(1, failure=text)])
    view = view_of(write_status(run, "failed", message=text))
    assert view["sampleSteps"][0]["samples"][0]["isCut"] and secret[:8] not in json.dumps(view)


@pytest.mark.parametrize("name", ["run_logs_v1", "quickstart_run"])
def test_released_logs_keep_every_curve_and_sample(tmp_path, name):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    rows = {path.stem: read_lines(path) for path in run.iterdir()}
    data = data_of(write_report(run))
    drawn = {chart["key"]: chart["curves"][0]["x"] for chart in data["charts"]}
    for key in {key for row in rows["metrics"] for key in row} - {"step"}:
        logged = {row["step"]: row[key] for row in rows["metrics"] if key in row}
        is_unused_kl = "kl" in key and not any(logged.values())
        assert drawn.get(key) == (None if is_unused_kl else list(logged)), key
    shown = sum(len(step["samples"]) for step in data["runs"][0]["sampleSteps"])
    assert shown == len(rows.get("samples", ()))


COUNTS = {"experience_count": 20, "filtered_count": 8, "reward_failures": 4}
SIZES = {"grpo-prompts-per-step": 8, "grpo-group-size": 8}


@pytest.mark.parametrize(
    ("fields", "counts", "settings", "total"),
    [
        ({"step_samples": 48}, COUNTS, SIZES, 48),
        ({}, COUNTS, SIZES, 32),
        ({}, {}, SIZES, 64),
        ({}, {"experience_count": math.nan}, {}, None),
        ({}, {}, SIZES | {"grpo-group-size": 1}, None),
    ],
)
def test_a_step_has_its_own_size_and_rewards_and_not_those_of_its_logged_samples(
    tmp_path, fields, counts, settings, total
):
    metrics = step_metrics(1) | {f"experience_pipeline/{name}": n for name, n in counts.items()}
    samples = [sample(1, index, **fields) for index in range(16)]
    run = write_run(tmp_path / "run", settings, metrics=[metrics], samples=samples)
    (step,) = view_of(run)["sampleSteps"]
    assert (step["logged"], step["total"], step["rewards"]) == (16, total, {"mean": 0.1})


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({}, "scored"),
        ({"finish_reason": "length"}, "truncated"),
        ({"finish_reason": "length", "reward": None}, "unscored"),
        ({"finish_reason": "failed", "reward": None}, "failed"),
        ({"outcome": "failed"}, "failed"),
    ],
)
def test_a_line_without_an_outcome_gets_the_one_that_it_shows(tmp_path, fields, outcome):
    assert shown_sample(tmp_path, **fields)["outcome"] == outcome


def test_a_result_is_marked_only_where_it_tells_of_an_error(tmp_path):
    errors = [str({"error": "it's gone"}), str({"error": "gone"}), '{"error": {"code": 4}}']
    errors += ["Error: no such file", "Traceback (most recent call last):\n"]
    good = ['{"error": null, "rows": 3}', '{"error": ""}', '{"error": 0.01}', "Errors found: 0"]
    turns = [{"role": "tool", "content": text} for text in [*errors, *good]]
    turns += [{"role": role, "content": errors[0]} for role in ("user", "assistant")]
    (shown,) = shown_sample(tmp_path, conversations=[turns])["segments"]
    marks = [turn["mark"] for turn in shown]
    assert marks == ["error"] * len(errors) + [None] * len(good) + [None, "sampled"]


def test_the_error_that_the_agents_sdk_writes_is_marked(tmp_path):
    tool = pytest.importorskip("agents.tool")
    turn = {"role": "tool", "content": tool.default_tool_error_function(None, KeyError("a"))}
    assert shown_sample(tmp_path, conversations=[[turn]])["segments"][0][0]["mark"] == "error"


def test_a_prompts_own_answers_are_given_and_reasoning_shows_under_any_key(tmp_path):
    example = {"role": "assistant", "content": "It is 5."}
    own = example | {"thinking": "Hm."}
    turns = [*PROMPT, example | {"loss": False}, *PROMPT, own]
    shown = shown_sample(tmp_path, prompt=[*PROMPT, example, *PROMPT], conversations=[turns])
    assert [turn["mark"] for turn in shown["prompt"]] == [None, "given", None]
    assert [(turn["mark"], turn["reasoning"]) for turn in shown["segments"][0]] == [
        ("sampled", "Hm.")
    ]


def test_the_prompt_is_left_out_of_segments_only_where_all_start_with_it(tmp_path):
    turn = {"role": "assistant", "content": "5"}
    for name, second, lengths in (("all", [*PROMPT, turn], [1, 1]), ("one", [turn], [2, 1])):
        shown = shown_sample(tmp_path / name, conversations=[[*PROMPT, turn], second])
        assert list(map(len, shown["segments"])) == lengths


def test_long_names_keep_the_words_that_differ():
    base = "qwen2.5-0.5b-gsm8k-grpo"
    names = [base, f"{base}_lr-1e-6_long", f"{base}_lr-1e-5_long"]
    assert short_labels(names) == [base, "…lr-1e-6_long", "…lr-1e-5_long"]
    assert short_labels(["run-a", "run-b"]) == ["run-a", "run-b"]


@given(st.lists(st.text("ab1-_/…", min_size=1, max_size=8), min_size=1, max_size=6, unique=True))
def test_runs_never_share_a_label(middles):
    labels = short_labels([f"a-long-start-{middle}-and-a-long-end" for middle in middles])
    assert len(set(labels)) == len(middles)
