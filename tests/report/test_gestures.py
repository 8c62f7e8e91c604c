"""A mouse and a finger on the charts, in Chromium."""

import math
import re

import pytest
from playwright.sync_api import expect

from tests.report.runs import sample, write_long_run, write_report, write_run, write_status
from tests.support.marks import slow

pytestmark = pytest.mark.long

REWARD, NORM = "rollout/reward/mean", "actor/grad_norm"
NAMES = [
    f"qwen2.5-0.5b-gsm8k-grpo-lr{lr}-seed-{seed}-warmup-cosine-long"
    for lr in ("1e-6", "3e-6", "1e-5")
    for seed in (1, 2)
]


def write_line(folder, level):
    """A reward that rises from `level` by 1 at each of 20 steps."""
    metrics = [{"step": step, REWARD: level + step, NORM: step} for step in range(1, 21)]
    samples = [sample(step, response=f"step {step} of {folder.name}") for step in range(1, 21)]
    return write_run(folder, metrics=metrics, samples=samples)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return write_report(*(write_line(folder / name, 10 * n) for n, name in enumerate(NAMES)))


def point_of(tab, run, step):
    return tab.plot(REWARD).locator(".trace").nth(run).locator(".point").nth(step - 1)


def expect_samples(tab, step, name):
    expect(tab.page.locator(".sample pre")).to_contain_text(f"step {step} of {name}")
    expect(tab.page.locator("#sample-count")).to_be_in_viewport()


def test_a_click_opens_the_samples_of_that_run_and_back_returns_to_the_chart(open_tab, sweep):
    tab = open_tab(sweep)
    place = tab.point_at(point_of(tab, 1, 7))
    scrolled = tab.scrolled()
    tab.page.mouse.click(*place)
    expect_samples(tab, 7, NAMES[1])
    tab.page.go_back()
    expect(tab.plot(REWARD)).to_be_in_viewport()
    assert (tab.page.url, tab.scrolled()) == (sweep.as_uri(), scrolled)
    tab.page.go_forward()
    expect_samples(tab, 7, NAMES[1])

    tab.page.click("nav >> text=Curves")
    tab.point_at(point_of(tab, 4, 3))
    assert len(set(tab.texts(".tooltip bdi"))) == 6
    assert tab.texts(".tooltip .picked") == ["…lr1e-5-seed-1…43"] and not tab.errors


def test_a_quick_tap_is_a_click_and_the_legend_shows_on_a_phone(open_tab, sweep):
    tab = open_tab(sweep, phone=True)
    place = tab.middle_of(point_of(tab, 2, 12))
    labels = tab.page.locator("#legend bdi").all()
    for label in labels:
        expect(label).to_be_in_viewport(ratio=1)
    assert len({label.inner_text() for label in labels}) == 6
    tab.touch(place)
    expect_samples(tab, 12, NAMES[2])
    nav, heading = (tab.page.locator(part).bounding_box() for part in ("nav", "#samples h2"))
    assert heading["y"] >= nav["height"] and not tab.errors
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("pixels", [24, slow(12), slow(150)])
def test_a_swipe_up_a_chart_only_scrolls(open_tab, sweep, pixels):
    tab = open_tab(sweep, phone=True)
    place, ticks = tab.middle_of(point_of(tab, 2, 12)), tab.ticks(REWARD, "x")
    scrolled = tab.scrolled()
    tab.stop_clock()
    tab.touch(place, by=(3, -pixels), moves=4)
    tab.pass_time()
    assert tab.page.input_value("#sample-step") == "20" and tab.ticks(REWARD, "x") == ticks
    if pixels > 15:  # Chromium takes less for a trembling finger.
        assert tab.scrolled() > scrolled


def test_a_drag_by_a_finger_zooms_both_axes_and_is_undone_three_ways(open_tab, sweep):
    tab = open_tab(sweep, phone=True)
    whole = tab.ticks(REWARD, "x")
    tab.stop_clock()

    def tap_twice():
        for place in [tab.middle_of(tab.plot(REWARD))] * 2:
            tab.touch(place)

    for undo in (tap_twice, tab.page.get_by_text("Show all steps").tap, tab.page.go_back):
        (left, _), (right, y) = (tab.middle_of(point_of(tab, 2, step)) for step in (11, 16))
        tab.touch((right, y), by=(left - right, 4), moves=3)
        tab.pass_time()
        assert 11 <= min(tab.ticks(REWARD, "x")) < max(tab.ticks(REWARD, "x")) <= 16
        assert 10 < min(tab.ticks(NORM, "y")) < max(tab.ticks(NORM, "y")) < 17
        undo()
        expect(tab.page.locator("#zoom-out")).to_be_hidden()
        tab.pass_time()
        assert tab.ticks(REWARD, "x") == whole
    assert tab.page.input_value("#sample-step") == "20" and not tab.errors


def test_runs_in_trouble_come_first_on_a_phone(open_tab, tmp_path):
    states = ["finished", "stopped", "finished", "finished", "finished", "diverged"]
    runs = [write_run(tmp_path / name, metrics=[]) for name in NAMES]
    tab = open_tab(write_report(*map(write_status, runs, states)), phone=True)
    assert tab.texts(".ending bdi") == [NAMES[place] for place in (5, 1, 0, 2, 3, 4)]
    expect(tab.page.get_by_text("Diverged after")).to_be_in_viewport()


def test_a_zoom_beside_a_spike_rescales_the_values(open_tab, tmp_path):
    tab = open_tab(write_report(write_long_run(tmp_path / "run", {20: 1000}, steps=300)))
    x, y = tab.point_at(tab.plot(NORM))
    tab.page.mouse.down()
    tab.page.mouse.move(x + 60, y, steps=2)
    tab.page.mouse.up()
    assert 0.5 < min(tab.ticks(NORM, "y")) < max(tab.ticks(NORM, "y")) < 1.5
    tab.page.locator(f'[data-key="{NORM}"] .scale').click()
    assert 0.5 < min(tab.ticks(NORM, "y")) < max(tab.ticks(NORM, "y")) < 1.5


@pytest.mark.parametrize("phone", [False, slow(True)])
def test_in_10_000_steps_a_spike_or_a_nan_opens_its_own_samples(
    open_tab, tmp_path, little_room, phone
):
    first = write_long_run(tmp_path / "first", {}, steps=200)
    second = write_long_run(tmp_path / "second", {1111: math.nan, 4321: 50, 7654: 20})
    tab = open_tab(write_report(first, second), phone=phone)
    press = tab.touch if phone else lambda place: tab.page.mouse.click(*place)
    line = tab.plot(NORM).locator(".js-line").nth(1)
    # Each aim is a few pixels off, which is a hundred steps. The last is at a spike's side.
    for step, rank, lower in ((4321, 0, 2), (7654, 1, -3), (4321, 0, 60)):
        x, y = sorted(tab.corners_of(line), key=lambda corner: corner[1])[rank]
        press((x + 3, y + lower))
        expect_samples(tab, step, "second")
    x, y = tab.middle_of(tab.plot(NORM).locator(".xy2 .point"))
    press((x - 3, y + 2))
    expect_samples(tab, 1111, "second")

    tab.page.evaluate("openSamples(1, 5003)")
    assert "--sample-steps 5003" in tab.page.inner_text("#sample-count")
    assert not tab.texts(".sample") and not tab.errors


def luminance(colour):
    linear = [((channel / 255 + 0.055) / 1.055) ** 2.4 for channel in colour]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_spikes_stand_out_in_both_themes(open_tab, tmp_path):
    """WCAG asks graphics for a contrast of 3 to 1."""
    tab = open_tab(write_report(write_long_run(tmp_path / "run", {120: 50}, steps=300)))
    paint = """line => [getComputedStyle(line).stroke,
        getComputedStyle(line.closest(".trace")).opacity,
        getComputedStyle(line.closest(".card")).backgroundColor]"""

    def contrast(line):
        ink, opacity, card = line.evaluate(paint)
        ink, card = ([int(part) for part in re.findall(r"\d+", colour)] for colour in (ink, card))
        seen = [b + float(opacity) * (a - b) for a, b in zip(ink, card, strict=True)]
        darker, lighter = sorted(luminance(colour) + 0.05 for colour in (seen, card))
        return lighter / darker

    for theme, is_dark in (("light", False), ("dark", True)):
        tab.page.emulate_media(color_scheme=theme)
        text = "rgb(151, 163, 180)" if is_dark else "rgb(95, 107, 124)"
        expect(tab.plot(NORM).locator(".xtick text").first).to_have_css("fill", text)
        lines = tab.plot(NORM).locator(".js-line").all()
        tall = [line for line in lines if line.bounding_box()["height"] > 100]
        assert max(map(contrast, tall)) >= 3
