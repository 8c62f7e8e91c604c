"""The tutorial runs in a real Jupyter kernel, whose event loop is already running."""

import os

import pytest

from tests.support.manual import examples, read_page
from tests.support.paths import ROOT
from tests.support.processes import BIN, ON_CPU
from tests.support.runs import read_lines
from tests.support.stand_ins import PREAMBLE, furnish

pytestmark = [pytest.mark.megatron, pytest.mark.long]

SECOND_RUN = '''
import asyncio

def look_up(order: int) -> str:
    """Finds an order.

    Args:
        order: Its number.
    """
    return "It is in Oslo."

async def is_short(completions, **kwargs):
    await asyncio.sleep(0)
    return [1 / len(str(completion)) for completion in completions]

megatron_rl.train(
    hf_checkpoint="HuggingFaceTB/SmolLM2-135M-Instruct",
    chat_template="examples/calculator/template.jinja",
    prompt_data=rows, rewards=is_short, tools=[look_up],
    train_iters=2, grpo_prompts_per_step=2, grpo_group_size=4, rollout_max_response_len=8,
    save="runs/second",
)
'''


def test_the_tutorial_and_a_second_run_with_a_tool_work_in_a_notebook(tmp_path):
    from nbclient import NotebookClient
    from nbformat import v4

    blocks = examples(f"{read_page('tutorial.md')}\n```python{SECOND_RUN}```")
    furnish(tmp_path, blocks)
    codes = [PREAMBLE, *("%%bash\n" * (block.language == "sh") + block.code for block in blocks)]
    notebook = v4.new_notebook(cells=list(map(v4.new_code_cell, codes)))
    environment = ON_CPU | {"PATH": f"{BIN}{os.pathsep}{ON_CPU['PATH']}", "PYTHONPATH": str(ROOT)}
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path, env=environment)

    shown = "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs)
    assert "Held-out accuracy: " in shown and "\nmemory: " in shown and "fits:      yes" in shown
    samples = read_lines(tmp_path / "runs/tickets/samples.jsonl")
    assert samples[-1]["step"] == 4 and "Which team" in (tmp_path / "tickets.html").read_text()
    episodes = read_lines(tmp_path / "runs/second/samples.jsonl")
    assert all(row["reward"] > 0 for row in episodes) and "It is in Oslo." in str(episodes)
