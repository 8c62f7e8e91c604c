"""Context parallelism, the virtual pipeline and unequal stages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.config import LayoutConfig
from tests.support import batches, reference
from tests.support.audits import audit
from tests.support.backend import CP, EP, GPP, PP, TP
from tests.support.checkpoints import differing_state, iteration
from tests.support.gradients import FULL_RECOMPUTE, OVERLAPPED, gradients_off_policy, one_gradient
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.runs import refusal, train

pytestmark = pytest.mark.megatron

VIRTUAL = "--num-layers-per-virtual-pipeline-stage=1"
FIRST, LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"


@pytest.mark.parametrize(
    ("family", "layers", "ranks", "flags"),
    [
        ("llama", 2, 2, [CP, 2]),
        ("llama", 4, 2, [PP, 2, VIRTUAL, "--micro-batch-size=3"]),
        ("qwen3", 3, 2, [PP, 2]),
        slow("llama", 30, 4, [PP, 4]),
        slow("qwen2", 4, 2, [PP, 2, LAST, 3, "--micro-batch-size=1"]),
        slow("llama_biased", 2, 3, [CP, 3, "--micro-batch-size=1"]),
        slow("qwen3", 2, 4, [CP, 2, TP, 2, "--sequence-parallel"]),
        slow("qwen3", 2, 4, [CP, 2, *FULL_RECOMPUTE, "--recompute-num-layers=1"]),
        slow("llama", 6, 4, [CP, 2, PP, 2, VIRTUAL, "--overlap-grad-reduce"]),
        slow("mistral", 6, 3, [PP, 3, VIRTUAL]),
        slow("mixtral", 4, 4, [PP, 2, VIRTUAL, EP, 2, "--micro-batch-size=1"]),
    ],
)
@pytest.mark.pretend(kernels=False)
def test_the_one_process_gradient(tiny, family, layers, ranks, flags, device):
    """The samples share prompts, and one has a response of one token."""
    folder = tiny(family, num_hidden_layers=layers)
    metrics, found = on_ranks(ranks, one_gradient, folder, flags, device=device)
    model = reference.load(folder)
    expected = reference.gradients(model, batches.experiences())
    assert reference.relative_error(found, expected) < 1e-4
    norm = sum(gradient.square().sum() for gradient in expected.values()).sqrt()
    assert metrics["actor/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    loss = reference.loss(model, batches.experiences())
    assert metrics["actor/loss"] == pytest.approx(loss.item())


def test_a_ratio_over_a_whole_sample_spans_the_context_ranks(tiny):
    folders = tiny("qwen2"), tiny("qwen2", rms_norm_eps=0.03)
    model, old = map(reference.load, folders)
    seen = on_ranks(2, gradients_off_policy, *folders, [CP, 2])
    for (policy, dual, mode), (_, found) in seen.items():
        options = {"mode": mode, "max_len": 13, "old": old, "policy": policy, "dual": dual}
        expected = reference.gradients(model, batches.experiences(), **options)
        assert reference.relative_error(found, expected) < 1e-4


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, [PP, 2, VIRTUAL]),
        slow(2, [CP, 2, "--use-distributed-optimizer"]),
        slow(2, [PP, 2, FIRST, 3, GPP, 1]),
        slow(3, [GPP, 3]),
        slow(4, [PP, 2, VIRTUAL, *OVERLAPPED]),
    ],
)
def test_a_whole_run_is_the_one_process_run(run_flags, tiny, tmp_path, ranks, layout):
    flags = [*run_flags, "--hf-checkpoint", tiny("llama", num_hidden_layers=4), "--train-iters=3"]
    flags += ["--grpo-kl-beta=0.1", "--global-batch-size=5", "--check-weight-update-equal"]
    a, b, c = (tmp_path / name for name in "abc")
    train(*flags, "--save", a)
    train(*flags, *layout, "--save", b, "--save-interval=1", ranks=ranks)
    assert audit("compare", a, b, "--atol=1e-5")[1]["differences"] == []
    train(*flags, *layout, "--load", b, "--ckpt-step=1", "--save", c, ranks=ranks)
    assert differing_state(iteration(b, 3), iteration(c, 3)) == []


def test_the_middle_stages_take_what_is_left_over():
    stages = LayoutConfig(pipeline_model_parallel_size=4).stages(30)
    assert [len(run) for (run,) in stages] == [7, 8, 8, 7]


@given(st.integers(1, 9), st.integers(0, 40))
def test_stages_hold_each_layer_once_and_differ_by_at_most_one(depth, more):
    runs = [run for (run,) in LayoutConfig(pipeline_model_parallel_size=depth).stages(depth + more)]
    assert [layer for run in runs for layer in run] == list(range(depth + more))
    assert len(runs) == depth and max(map(len, runs)) - min(map(len, runs)) <= 1


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([CP, 2], "x CP 2 does not divide the world size of 1"),
        ([VIRTUAL], "needs --pipeline-model-parallel-size above 1"),
        ([PP, 2, VIRTUAL], "two or more chunks"),
        ([PP, 2, FIRST, 2], "must leave each of the 2 stages a layer"),
    ],
)
def test_refusals(run_flags, given, cause):
    assert cause in refusal(*run_flags, *given)
