"""The pages of runs that were really trained, in Chromium."""

import re
from collections import Counter
from statistics import fmean

import pytest
from playwright.sync_api import expect

from tests.report.agent import FEW_SHOT, SUMMARY
from tests.report.runs import write_report
from tests.report.trained import SIZES, agents_run, diverged_run
from tests.support.paths import FIXTURES
from tests.support.runs import read_lines, read_metrics, train

pytestmark = pytest.mark.megatron


def logged_turns(run, step, role):
    rows = [row for row in read_lines(run / "samples.jsonl") if row["step"] == step]
    turns = [turn for row in rows for turns in row["conversations"] for turn in turns]
    return [turn for turn in turns if turn["role"] == role]


@pytest.mark.long
def test_a_run_that_diverged_says_so_first(open_tab, tiny, prompt_file, tmp_path):
    run = diverged_run(tmp_path / "run", tiny("llama"), prompt_file)
    last = read_metrics(run)[-1]["step"]
    tab = open_tab(write_report(run))
    assert tab.page.inner_text("main").split("\n")[1] == f"Diverged after step {last} of 40"
    assert "--lr" in tab.page.inner_text(".ending pre")
    assert not tab.page.locator("[data-key*=kl]").count()
    tab.page.get_by_text("Read the last samples").click()
    count = tab.page.locator("#sample-count")
    expect(count).to_contain_text(re.compile(f"Step {last + 1}: 8 of 16 .* had not finished"))

    (run / "status.json").unlink()  # As in a folder of an earlier release.
    top = open_tab(write_report(run)).page.inner_text("header")
    assert f"The logs end at step {last} of 40" in top and f"Step {last + 1} has samples" in top
    assert not tab.errors


@pytest.mark.long
def test_a_critics_curves_and_values_are_shown(open_tab, talker, prompt_file, tmp_path):
    run = agents_run(tmp_path / "run", talker("example"), prompt_file, "--advantage-estimator=ppo")
    row = next(row for row in read_lines(run / "samples.jsonl") if row["step"] == 2)
    tab = open_tab(write_report(run))
    assert "Explained variance of the critic" in tab.page.inner_text("main")
    tab.page.locator(".values > summary").first.click()
    shown = tab.page.locator(".token small")
    expect(shown).to_have_count(row["response_tokens"])
    values = [float(text.replace("\N{MINUS SIGN}", "-")) for text in shown.all_inner_texts()]
    assert values == pytest.approx(row["values"], rel=1e-2) and any(values) and not tab.errors


@pytest.mark.slow
def test_an_agents_own_turns_and_failed_calls_are_marked(open_tab, talker, prompt_file, tmp_path):
    run = agents_run(tmp_path / "run", talker("example"), prompt_file)
    tab = open_tab(write_report(run))
    written = {FEW_SHOT[1]["content"], SUMMARY["content"]}
    assert set(tab.texts(".message:has-text('not sampled') pre")) == written
    sampled = [turn for turn in logged_turns(run, 2, "assistant") if turn["content"] not in written]
    assert tab.page.locator("[data-mark=sampled]").count() == len(sampled)
    errors = [t["content"] for t in logged_turns(run, 2, "tool") if not t["content"].isdigit()]
    assert errors and tab.texts(".message:has-text('failed call') pre") == errors

    count, metrics = tab.page.inner_text("#sample-count"), read_metrics(run)[-1]
    mean, best = metrics["rollout/reward/mean"], metrics["rollout/reward/max"]
    mean += 1e-9  # JavaScript rounds a tie up, and Python to even.
    assert "8 of 16 samples" in count and f"mean {mean:.4g}, best {best:g}" in count
    assert tab.texts(".headline") == ["Finished at step 2 of 2"] and not tab.errors


@pytest.mark.slow
def test_an_agents_failures_are_counted_beside_its_reward(open_tab, talker, prompt_file, tmp_path):
    flags = ["--log-samples=4", "--failure-reward=-2", "--eval-prompt-data", "sums", prompt_file]
    run = tmp_path / "run"
    agents_run(run, talker("example"), prompt_file, *flags, agent="unreliable", steps=1)
    rows, tab = read_lines(run / "samples.jsonl"), open_tab(write_report(run))
    outcomes = Counter(row["outcome"] for row in rows)
    failed, unscored = outcomes["failed"], outcomes["unscorable"]
    assert failed > 1 and unscored > 1
    (top,) = tab.texts(".ending")
    assert f"{failed} samples failed and {unscored} samples could not be scored, of 16." in top
    assert "In the evaluations on sums" in top
    keys = ["rollout/reward/mean", "rollout/failed_ratio", "rollout/unscored_ratio"]
    assert tab.texts("#main-charts .readings code")[:3] == keys

    mean = fmean(row["reward"] for row in rows if row["reward"] is not None)
    count = tab.page.inner_text("#sample-count")
    assert "16 of 16 samples" in count and f"mean {mean:.4g}," in count
    assert f"worst -2; {100 * failed / 16:g}% failed; {100 * unscored / 16:g}% could not" in count
    for outcome, reward, cause in (
        ("failed", "failure reward -2", "KeyError"),
        ("unscorable", "no reward", "the judge is away"),
    ):
        tab.page.select_option("#sample-outcome", outcome)
        assert tab.texts(".badge.reward") == [reward] * outcomes[outcome]
        assert all(cause in text for text in tab.texts(".sample"))
    assert not tab.errors


@pytest.mark.slow
def test_the_failed_calls_of_the_tool_loop_are_marked(open_tab, talker, prompt_file, tmp_path):
    run = tmp_path / "run"
    flags = ["--hf-checkpoint", talker("example"), "--prompt-data", prompt_file, "--save", run]
    flags += ["--tools", f"{FIXTURES}/episodes.py:TOOLS", "--rm-type=exact", "--max-turns=4"]
    train(*flags, *SIZES, "--train-iters=1", "--fp32", "--grpo-kl-beta=0.1")
    tab = open_tab(write_report(run))
    results = [turn["content"] for turn in logged_turns(run, 1, "tool")]
    errors = [text for text in results if text not in ("3", "34", "11", "x")]
    assert errors and tab.texts(".message:has-text('failed call') pre") == errors
    assert "KL to the reference" in tab.texts("#main-charts h3")
