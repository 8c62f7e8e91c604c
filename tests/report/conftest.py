import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from megatron_rl.report import page as page_module
from tests.report.tab import Tab

PATIENCE_MS = 60_000  # Only a failing test waits this long.


@pytest.fixture
def little_room(monkeypatch):
    """Leaves the samples their least room, which is half a megabyte."""
    monkeypatch.setattr(page_module, "PAGE_BYTES", 0)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        is_required = os.environ.get("MEGATRON_RL_REQUIRE_BROWSER")
        (pytest.fail if is_required else pytest.skip)("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_tab(browser):
    contexts = []

    def open_report(path, *, phone=False, **options):
        size = {"width": 360, "height": 740} if phone else {"width": 1400, "height": 900}
        options |= {"viewport": size, "has_touch": phone, "is_mobile": phone}
        contexts.append(browser.new_context(offline=True, **options))
        tab = Tab(contexts[-1].new_page())
        tab.page.set_default_timeout(PATIENCE_MS)
        tab.page.on("request", lambda request: tab.requests.append(request.url))
        tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
        # The console is where a request shows that the page's own policy stopped.
        tab.page.on("console", lambda line: line.type == "error" and tab.errors.append(line.text))
        tab.page.goto(path.as_uri())
        return tab

    yield open_report
    for context in contexts:
        context.close()
