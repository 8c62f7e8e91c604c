import json
from functools import cache

import pytest

from megatron_rl.cli import main
from tests.support.published import write_with_tokenizer


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The folder of a published model, without its weights."""
    return cache(lambda name: write_with_tokenizer(tmp_path_factory.mktemp("published"), name))


@pytest.fixture
def call(capsys):
    """The status, the output and the errors of `megatron-rl plan`."""

    def run(*words):
        capsys.readouterr()
        return main(["plan", *map(str, words)]), *capsys.readouterr()

    return run


@pytest.fixture
def plan(call):
    """The JSON of `megatron-rl plan`."""

    def run(*words):
        status, out, err = call(*words, "--json")
        assert status in (0, 1) and not err, err
        found = json.loads(out)
        assert found["fits"] == (status == 0)
        return found

    return run


@pytest.fixture
def qwen(plan, published):
    """The plan of Qwen3-8B on eight GPUs, with these further flags."""
    model = ["--hf-checkpoint", published("Qwen/Qwen3-8B"), "--world-size", 8]
    return lambda *words: plan(*model, *words)
