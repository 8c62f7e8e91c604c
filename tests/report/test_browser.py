"""The page as headless Chromium shows it."""

import math
import re

import pytest
from playwright.sync_api import expect

from megatron_rl.report import page as page_module
from tests.report.runs import (
    PROMPT,
    sample,
    step_metrics,
    warning,
    write_report,
    write_run,
    write_status,
)

# With no slash in it, this can name a folder too. Its addresses lead to no host and no file.
MARKUP = "<b>&amp;<script>planted=1<\\script><a href='#planted'><img src=planted.png>%{y}$data"
RESPONSE = f"</script><script>window.planted = 1</script><!--<script>{MARKUP} é \ud800"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": MARKUP}}}
EPISODE = [
    *PROMPT,
    {"role": "assistant", "content": None, "reasoning_content": MARKUP, "tool_calls": [CALL]},
    {"role": "tool", "content": MARKUP},
    {"role": MARKUP, "content": [{"type": "text", "text": MARKUP}]},
]


def write_comparison(folder):
    """Two runs, of which the first has markup in every text."""
    further = {MARKUP: 1.0, f"time/{MARKUP}": 0.5, f"eval/{MARKUP}/reward/mean@1": 0.5}
    metrics = [step_metrics(step) | further for step in range(4)]
    metrics[2]["actor/grad_norm"] = math.nan
    samples = [
        *(sample(1, index, reward=reward) for index, reward in enumerate([0.5, None, 1.0, 0.0])),
        sample(3, 4, response=RESPONSE, prompt=MARKUP, label={MARKUP: 1}, outcome=MARKUP),
        sample(3, 5, conversations=[EPISODE, EPISODE[2:]], failure=MARKUP, finish_reason="failed"),
    ]
    marked = write_run(
        folder / MARKUP,
        {"seed": 1, "lr": 0.1, "hf-checkpoint": MARKUP, MARKUP: [MARKUP]},
        metrics=metrics,
        samples=samples,
        warnings=[warning(1), warning(2, MARKUP, MARKUP)],
    )
    write_status(marked, "failed", message=MARKUP)
    plain = write_run(folder / "plain", {"seed": 1, "lr": 0.2}, samples=[sample(2, 9)])
    return write_report(marked, plain)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return write_comparison(tmp_path_factory.mktemp("runs"))


def test_the_curves_are_drawn_and_markup_stays_text_and_nothing_is_fetched(open_tab, report):
    tab = open_tab(report)
    lines = tab.plot("rollout/reward/mean").locator("path.js-line")
    expect(lines).to_have_count(2)
    heights = [float(y) for y in re.findall(r",([\d.]+)", lines.first.get_attribute("d"))]
    assert heights[0] > heights[-1]  # The reward rises, and a screen's y runs downwards.
    assert tab.plot("rollout/truncated_ratio").locator(".shapelayer path").count() == 1
    assert "NaN or infinite in 1 step, first at 2" in tab.texts(".broken")[0]
    assert tab.page.locator("#time .bars .point").count() > 0

    assert tab.texts(".sample pre")[0].startswith(RESPONSE.removesuffix("\ud800"))
    assert tab.texts(".call") == [f'add({{"a": "{MARKUP}"}})'.replace("\\", "\\\\")]
    assert tab.texts(".sample h4") == ["Segment 1 of 2", "Segment 2 of 2"]
    for place in (".task pre", ".reasoning", ".failure", ".role", ".warning p", ".value", "bdi"):
        assert MARKUP in tab.texts(place), place
    assert MARKUP in tab.texts(".ending pre") and MARKUP in tab.texts(".badge")

    tab.page.locator("#metrics summary", has_text="other").click()
    expect(tab.page.locator("#metrics path.js-line")).to_have_count(1)
    assert MARKUP in tab.texts("#metrics h3")
    for plot in (tab.plot("rollout/reward/mean"), tab.page.locator("#time .plot").first):
        tab.point_at(plot.locator(".point").nth(1))
        expect(plot.locator(".tooltip")).to_contain_text("<b>&amp;")
        assert tab.planted_elements() == 0
    assert tab.page.evaluate("window.planted") is None
    assert (tab.requests, tab.errors) == ([report.as_uri()], [])


def test_the_checks_catch_a_page_that_parses_its_texts(open_tab, tmp_path, monkeypatch):
    def faulty(name, read=page_module._asset):
        parsing = "if (tag === 'pre') made.innerHTML = made.textContent; return made;"
        return read(name).replace("return made;", parsing, name == "text.js")

    monkeypatch.setattr(page_module, "_asset", faulty)
    run = write_run(tmp_path / "run", metrics=[], samples=[sample(1, response="<img src=a.png>")])
    tab = open_tab(write_report(run))
    assert tab.planted_elements() == 1 and "Content Security Policy" in tab.errors[0]


def test_samples_are_browsed_by_step_and_by_reward(open_tab, report):
    tab = open_tab(report)

    def shown():
        return [int(text.split()[1]) for text in tab.texts(".sample-facts span:text('sample ')")]

    assert shown() == [4, 5]
    tab.page.click("#earlier-step")
    assert shown() == [0, 1, 2, 3]
    tab.page.select_option("#sample-order", label="Highest reward first")
    assert shown() == [2, 0, 3, 1]
    tab.page.select_option("#sample-step", label="All")
    tab.page.fill("#least-reward", "0.6")
    assert shown() == [2, 4, 5]
    tab.page.fill("#sample-search", "ADD(")
    assert shown() == [5]
    tab.page.get_by_text("Read the samples").first.click()
    assert shown() == [2, 0, 3, 1]
    plot = tab.plot("rollout/reward/mean")
    place = tab.point_at(plot.locator(".point").nth(2))
    expect(plot.locator(".tooltip")).to_contain_text("0.3")
    tab.page.mouse.click(*place)
    # The curves coincide, so the point is that of the run on top, which logged only step 2.
    expect(tab.page.locator("#sample-count")).to_contain_text("logged no samples at step 3")
    assert shown() == []
    tab.page.get_by_text("Read those of step 2").click()
    assert shown() == [9] and not tab.errors


def test_a_zoom_holds_for_every_chart_and_a_double_click_only_undoes_it(open_tab, report):
    tab = open_tab(report)
    plot, ticks = tab.plot("rollout/reward/mean"), tab.plot("actor/grad_norm").locator(".xtick")
    x, y = tab.point_at(plot.locator(".point").first)
    tab.page.mouse.move(x + 30, y - 20)
    tab.page.mouse.down()
    tab.page.mouse.move(x - 30, y - 20, steps=2)
    tab.page.mouse.up()
    expect(ticks).to_have_text(["1"])

    tab.stop_clock()
    place = tab.point_at(plot.locator(".point").first)
    tab.page.mouse.dblclick(*place)
    tab.pass_time()
    expect(ticks).to_have_count(4)
    assert tab.page.input_value("#sample-step") == "3" and not tab.errors


def test_a_phone_shows_the_differing_settings_first_and_never_scrolls_sideways(open_tab, report):
    tab = open_tab(report, phone=True)
    assert tab.texts(".differing td:first-child") == ["--lr", "--hf-checkpoint", f"--{MARKUP}"]
    assert tab.texts(".scrolls ~ .group dt") == ["--seed"]
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 360


def test_how_a_run_ended_comes_first_and_each_sample_says_what_it_is(open_tab, tmp_path):
    given = {"role": "assistant", "content": "A summary.", "loss": False}
    refused = {"role": "tool", "content": "No such file.", "is_error": True}
    turns = [*PROMPT, given, {"role": "assistant", "content": "a\u202eb"}, refused]
    rows = [
        {"outcome": "scored", "conversations": [turns]},
        {"outcome": "failed", "reward": -1, "advantage": -2, "failure": "the reward raised"},
        {"outcome": "truncated", "reward": -1, "advantage": -2, "failure": "no turns left"},
        {"outcome": "truncated", "finish_reason": "length", "response": " \n"},
        {"outcome": "unscorable", "reward": None, "advantage": None, "failure": "no judge"},
    ]
    figures = {"rollout/reward/mean": 0.25, "rollout/reward/max": 7, "rollout/reward/min": -1}
    run = write_run(
        tmp_path / "run",
        metrics=[{"step": 1, **figures}],
        samples=[sample(1, index, step_samples=32, **row) for index, row in enumerate(rows)],
    )
    tab = open_tab(write_report(write_status(run, "failed", 1, message="The disk is full.")))
    top = tab.page.inner_text("main").split("\n")
    assert top[:2] == ["run", "Failed after step 1 of 10"] and "The disk is full." in top[:5]

    count = tab.page.inner_text("#sample-count")
    assert "5 of 32 samples" in count and "whole step: mean 0.25, best 7, worst -1" in count
    facts = [one.locator(".badge").all_inner_texts() for one in tab.page.locator(".sample").all()]
    assert facts == [
        ["reward 1", "given, not sampled here", "failed call"],
        ["failed", "failure reward -1"],
        ["truncated", "failure reward -1"],
        ["truncated", "reward 1"],
        ["unscorable", "no reward"],
    ]
    assert tab.texts("[data-mark=sampled] pre")[0] == "aU+202Eb"
    assert tab.texts(".message i") == ['only white space: " \\n"']
    tab.page.select_option("#sample-outcome", "unscorable")
    (shown,) = tab.texts(".sample")
    assert "left out of training" in shown and "no judge" in shown and not tab.errors


def test_a_run_that_has_only_its_settings_makes_a_page(open_tab, tmp_path):
    run = write_run(tmp_path / "run")
    (run / "metrics.jsonl").unlink()
    tab = open_tab(write_report(run))
    assert tab.texts("#curve-hint") == ["No step has finished yet."] and not tab.errors
