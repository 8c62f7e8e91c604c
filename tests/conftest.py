import gc
import os
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

from megatron_rl.cli.quiet import silence_libraries
from tests.support.examples import SEEDED
from tests.support.pretend_gpu import has_card
from tests.support.ranks import PRETEND_ENV
from tests.support.rows import load_prompts, marked_demonstration, write_rows
from tests.support.talkers import save_talker
from tests.support.templates import NAMES, save_with_template
from tests.support.tiny import TinyModels, write_prompts

pytest.register_assert_rewrite(
    "tests.support.checkpoints", "tests.support.parity", "tests.support.syncs"
)
settings.register_profile("seeded", SEEDED)
settings.load_profile("seeded")
silence_libraries()
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.
# Ranks hide the GPUs and interpret Triton, so the vLLM rig would give them all its slow runner.
os.environ.setdefault("MEGATRON_RL_RIG_RUNNER", "cpu")
torch.set_num_threads(1)  # Idle threads spin, and would starve the ranks under test.


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail `gpu` tests without a GPU")
    parser.addoption("--require-vllm", action="store_true", help="fail `vllm` tests without vLLM")


@pytest.hookimpl(tryfirst=True)  # Before `-m` picks the tests.
def pytest_collection_modifyitems(items):
    """`pretend(only=...)` takes a case's parameters. The `gpu` cases that it rejects are `card`."""
    for item in items:
        only = _pretend_option(item, "only")
        if only and item.get_closest_marker("gpu") and not only(**item.callspec.params):
            item.add_marker("card")


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk all that the tests have imported.


@pytest.fixture(autouse=True)
def _pretend_kernels(request):
    """`pretend(kernels=False)` runs the torch references, as Triton's interpreter is slow."""
    if _pretend_option(request.node, "kernels") is False:
        PRETEND_ENV["MEGATRON_RL_KERNELS"] = "0"
    yield
    PRETEND_ENV.clear()


def _pretend_option(item, name):
    mark = item.get_closest_marker("pretend")
    return mark.kwargs.get(name) if mark else None


def pytest_runtest_setup(item):
    is_required = item.get_closest_marker("gpu") and item.config.getoption("--require-gpu")
    # It is also available where pytest itself runs on the pretend GPU, to rehearse a GPU's job.
    if is_required and not torch.cuda.is_available():
        pytest.fail("needs a GPU")
    if item.get_closest_marker("card") and not has_card():
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        stop = pytest.fail if item.config.getoption("--require-vllm") else pytest.skip
        stop("needs vLLM, which `make test-vllm` builds")


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow]),
        pytest.param("cuda_te", marks=[pytest.mark.gpu, pytest.mark.card]),
    ]
)
def device(request):
    """Where a test's ranks run; on GPUs, with Megatron's layers and with Transformer Engine's."""
    if request.param == "cuda_te":
        pytest.importorskip("transformer_engine")
    return request.param


@pytest.fixture(scope="module")
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    return cache(lambda *kind: save_talker(tmp_path_factory.mktemp("talker"), *kind))


@pytest.fixture(scope="session")
def real_template(tmp_path_factory):
    """A codec that spells any text, under the template of this name that TRL installs."""
    if not NAMES:
        pytest.skip("needs trl, for its chat templates")
    return cache(lambda name: save_with_template(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def prompt_file(tmp_path_factory):
    return write_prompts(tmp_path_factory.mktemp("data") / "prompts.jsonl", 6)


@pytest.fixture
def run_flags(tiny, prompt_file):
    """A short run on a tiny model."""
    return [
        *("--hf-checkpoint", tiny("llama"), "--prompt-data", prompt_file, "--rm-type", "exact"),
        *("--train-iters", 2, "--grpo-prompts-per-step", 2, "--grpo-group-size", 4),
        *("--rollout-max-response-len", 8, "--lr", 1e-3, "--adam-eps", 1e-4, "--fp32"),
    ]


@pytest.fixture
def load(tiny, tmp_path):
    """The prompts of a file with this content."""

    def run(content, name="rows.jsonl", **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_prompts(tiny, path, **settings)

    return run


@pytest.fixture
def marked(tiny, tmp_path):
    """A demonstration's tokens as text, with the trained ones in brackets."""
    return lambda row, template=None, **settings: marked_demonstration(
        tiny, write_rows(tmp_path / "e.jsonl", [row]), template, **settings
    )


@pytest.fixture(scope="session")
def partial_run(tiny, talker, prompt_file):
    from tests.support.pools import Runs  # After its imports' asserts are registered.

    return Runs(tiny, talker, prompt_file)
