import pytest

from megatron_rl import Episodes
from tests.support.paths import FIXTURES
from tests.support.scripts import Speaker

CODE = FIXTURES / "episodes.py"


@pytest.fixture(scope="session")
def speaker(talker):
    return Speaker(talker("example"))


@pytest.fixture(scope="session")
def tools():
    return Episodes(tools=[f"{CODE}:FAULTY"])


@pytest.fixture(scope="session")
def environment():
    return Episodes(environment=f"{CODE}:Tally")


@pytest.fixture
def model_flags(talker):
    """A short run, which still needs its data, its way in and its reward."""
    return [
        *("--hf-checkpoint", talker("example"), "--max-turns", 4),
        *("--train-iters", 3, "--grpo-prompts-per-step", 2, "--grpo-group-size", 4),
        *("--rollout-max-response-len", 12, "--lr", 1e-3, "--adam-eps", 1e-4, "--fp32"),
    ]


@pytest.fixture
def episode_flags(model_flags, prompt_file):
    return [*model_flags, "--prompt-data", prompt_file]
