"""The page as headless Chromium shows it."""

import math
import os
import re
import shutil
from dataclasses import dataclass, field

import pytest
from playwright.sync_api import Page, expect, sync_playwright

from megatron_rl.report import page as page_module
from tests.report.runs import PROMPT, sample, step_metrics, warning, write_report, write_run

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


@dataclass
class Tab:
    page: Page
    requests: list = field(default_factory=list)
    errors: list = field(default_factory=list)

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def plot(self, key):
        return self.page.locator(f'.chart[data-key="{key}"] .plot')

    def point_at(self, locator):
        """Moves the mouse there. Plotly covers its points with a layer that takes the events."""
        locator.scroll_into_view_if_needed()
        box = locator.bounding_box()
        place = (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        self.page.mouse.move(*place)
        return place

    def planted_elements(self):
        return self.page.locator("main :is(script, img, a)").count()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        is_required = os.environ.get("MEGATRON_RL_REQUIRE_BROWSER")
        (pytest.fail if is_required else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_tab(browser):
    context = browser.new_context(offline=True)

    def open_report(path, width=1400):
        tab = Tab(context.new_page())
        tab.page.set_viewport_size({"width": width, "height": 900})
        tab.page.on("request", lambda request: tab.requests.append(request.url))
        tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
        # The console is where a request shows that the page's own policy stopped.
        tab.page.on("console", lambda line: line.type == "error" and tab.errors.append(line.text))
        tab.page.goto(path.as_uri())
        return tab

    yield open_report
    context.close()


def write_comparison(folder):
    """Two runs, of which the first has markup in every text."""
    further = {MARKUP: 1.0, f"time/{MARKUP}": 0.5, f"eval/{MARKUP}/reward/mean@1": 0.5}
    metrics = [step_metrics(step) | further for step in range(4)]
    metrics[2]["actor/grad_norm"] = math.nan
    samples = [
        *(sample(1, index, reward=reward) for index, reward in enumerate([0.5, None, 1.0, 0.0])),
        sample(3, 4, response=RESPONSE, prompt=MARKUP, label={MARKUP: 1}, finish_reason=MARKUP),
        sample(3, 5, conversations=[EPISODE, EPISODE[2:]], failure=MARKUP, finish_reason="failed"),
    ]
    marked = write_run(
        folder / MARKUP,
        {"seed": 1, "lr": 0.1, "hf-checkpoint": MARKUP, MARKUP: [MARKUP]},
        metrics=metrics,
        samples=samples,
        warnings=[warning(1), warning(2, MARKUP, MARKUP)],
    )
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

    tab.page.locator("#metrics summary", has_text="other").click()
    expect(tab.page.locator("#metrics path.js-line")).to_have_count(1)
    assert MARKUP in tab.texts("#metrics h3")
    for plot in (tab.plot("rollout/reward/mean"), tab.page.locator("#time .plot").first):
        tab.point_at(plot.locator(".point").nth(1))
        expect(plot.locator(".hoverlayer")).to_contain_text("<b>&amp;")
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
    expect(plot.locator(".hoverlayer")).to_contain_text("0.3")
    tab.page.mouse.click(*place)
    expect(tab.page.locator("#sample-step")).to_have_value("3")
    tab.page.select_option("#sample-run", label="plain")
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

    # With the page's clock stopped, a busy machine cannot pull the two clicks apart.
    tab.page.clock.pause_at("2100-01-01")
    place = tab.point_at(plot.locator(".point").first)
    tab.page.clock.run_for(1000)
    tab.page.mouse.dblclick(*place)
    tab.page.clock.run_for(1000)
    expect(ticks).to_have_count(4)
    assert tab.page.input_value("#sample-step") == "3" and not tab.errors


def test_a_phone_shows_the_differing_settings_first_and_never_scrolls_sideways(open_tab, report):
    tab = open_tab(report, width=360)
    assert tab.texts(".differing td:first-child") == ["--lr", "--hf-checkpoint", f"--{MARKUP}"]
    assert tab.texts(".scrolls ~ .group dt") == ["--seed"]
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_run_that_has_only_its_settings_makes_a_page(open_tab, tmp_path):
    run = write_run(tmp_path / "run")
    (run / "metrics.jsonl").unlink()
    tab = open_tab(write_report(run))
    assert tab.texts("#curve-hint") == ["No step has finished yet."] and not tab.errors
