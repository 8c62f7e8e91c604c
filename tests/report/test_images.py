"""A run's images on its page, in Chromium."""

import pytest

from tests.report.runs import write_report
from tests.support import vision
from tests.support.paths import FIXTURES
from tests.support.runs import train


@pytest.mark.long
def test_a_rows_image_and_a_tools_are_shown_in_their_messages(open_tab, tmp_path):
    model, code = (
        vision.save_seer(tmp_path / "model", "qwen3_vl", calls=True),
        FIXTURES / "seeing.py",
    )
    train(
        *("--hf-checkpoint", model, "--prompt-data", vision.write_rows(tmp_path, 1), "--fp32"),
        *("--tools", f"{code}:look", "--max-turns=2", "--custom-rm-path", f"{code}:coin"),
        *("--train-iters=1", "--grpo-prompts-per-step=1", "--save", tmp_path / "run"),
    )
    tab = open_tab(write_report(tmp_path / "run"))

    def sizes(where):
        images = tab.page.locator(f"{where} img")
        images.evaluate_all("all => Promise.all(all.map(image => image.decode()))")
        return set(
            images.evaluate_all("all => all.map(i => `${i.naturalWidth}x${i.naturalHeight}`)")
        )

    assert sizes(".task") == {"8x16"} and sizes("[data-role=tool]") == {"12x8"}
    assert "<image:" not in tab.page.inner_text("main") and not tab.errors
