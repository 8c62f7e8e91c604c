"""Every example in the manual runs, unless it is exempted here."""

from dataclasses import replace

import pytest

from tests.docs.parsers import parse_commands
from tests.docs.reader import Reader
from tests.support.manual import PAGES, examples, read_page
from tests.support.ranks import on_ranks
from tests.support.stand_ins import MODELS

pytestmark = pytest.mark.megatron

QUICK = {"README.md", "python-api.md", "training.md"}  # The other pages are `long`.
# For each page, text that marks the blocks which cannot run here, and why. Their flags are parsed.
EXEMPT = {
    "README.md": {"make quickstart": "installs, and trains a real model"},
    "adding-a-family.md": {
        "FAMILY = ": "a copy of a source file, which tests/families compares with the original",
        '"smollm3": {': "one line of tests/support/tiny.py",
        "pytest tests/families": "runs other tests",
    },
    "architecture.md": {"make lint test": "runs this test"},
    "clusters.md": {"sbatch": "needs four nodes of GPUs"},
    "code.md": {"python -m benchmarks.": "needs a published data set"},
    "images.md": {"launch/recipes/shapes.yaml": "trains a real model"},
    "kernels.md": {"launch/gpu_report.sh": "needs a GPU"},
    "models.md": {
        "launch/train.sh 8": "needs eight GPUs",
        "TikTokenConverter": "needs Moonlight's own files, and tiktoken",
        "make test-all": "runs this test",
    },
    "performance.md": {
        "python -m benchmarks.": "takes minutes, most with a real model",
        "launch/gpu_report.sh": "needs a GPU",
    },
    "replay.md": {"python -m benchmarks.": "takes minutes, with a real model"},
    "vllm.md": {"pip install '.[vllm]'": "needs vLLM and eight GPUs"},
}
# Python that makes what a page takes for granted, beyond what `furnish` gives to every page.
GIVEN = {
    "README.md": "givens.megatrons_groups()",
    "distillation.md": "givens.quickstarts_model()",
    "python-api.md": "population = givens.population",
    "report.md": "givens.two_runs()",
    "rewards.md": "givens.reward_model()",
}
# Text that depends on the length of a run, which is shorter here.
REPLACED = {
    "episodes.md": {"29.parquet": "3.parquet"},
    "report.md": {"5120 5121": "1"},
    # This comes with a process group, so it cannot be given before the page has called `train`.
    "python-api.md": {"actor = Actor(": "givens.megatrons_groups()\nactor = Actor("},
}


def follow(text, folder, exempt=(), given="", replaced=()):
    blocks = examples(text)
    for mark in exempt:
        assert any(mark in block.code for block in blocks), f"no block has {mark!r} any more"
    read = [block for block in blocks if any(mark in block.code for mark in exempt)]
    if commands := [words for block in read if block.language == "sh" for words in block.commands]:
        on_ranks(1, parse_commands, commands)
    blocks = [block for block in blocks if block not in read]
    for old, new in dict(replaced).items():
        blocks = [replace(block, code=block.code.replace(old, new)) for block in blocks]
    with Reader(folder, blocks) as reader:
        if given:
            reader.python(f"from tests.docs import givens\n{given}")
        for block in blocks:
            reader.follow(block)
        assert not reader.unused, f"no example uses {', '.join(reader.unused)}"


# test_notebook.py runs the tutorial.
WITH_EXAMPLES = [name for name in PAGES if examples(read_page(name)) and name != "tutorial.md"]


@pytest.mark.parametrize(
    "page", [n if n in QUICK else pytest.param(n, marks=pytest.mark.long) for n in WITH_EXAMPLES]
)
def test_a_pages_examples_run(page, tmp_path):
    tables = EXEMPT.get(page, {}), GIVEN.get(page, ""), REPLACED.get(page, {})
    follow(read_page(page), tmp_path, *tables)


SHORT = f"--hf-checkpoint {MODELS[0]} --prompt-data train.jsonl --train-iters 1"
REWARD = "```python\n# mine.py\ndef score(solution_str, ground_truth):\n    return {}\n```\n"
REWARDED = f"```sh\nmegatron-rl train {SHORT} --custom-rm-path mine.py:score\n```"


@pytest.mark.parametrize(
    ("page", "exempt", "cause"),
    [
        (f"```sh\nmegatron-rl train {SHORT} --lrate 1\necho done\n```", (), "--lrate"),
        ("```sh\nsbatch launch/train.sbatch --lrate 1\n```", ["sbatch"], "--lrate"),
        ("```sh\nmegatron-rl export a b --step 1\n```", ["export"], "--step"),
        (REWARD.format("1 / 0") + REWARDED, (), "ZeroDivisionError"),
        (REWARD.format("1"), (), "no example uses score"),
        ("```yaml\n# run.yaml\nlr: 1\n```", (), "no example uses run.yaml"),
        ("```python\nfrom megatron_rl import Trainer\n```", (), "cannot import name 'Trainer'"),
        ("```bash\ntrue\n```", (), "line 1: bash"),
    ],
    ids=["flag", "exempt train", "exempt export", "reward", "unused", "file", "python", "language"],
)
def test_a_planted_fault_fails(page, exempt, cause, tmp_path):
    with pytest.raises(AssertionError, match=cause):
        follow(page, tmp_path, exempt)
