"""What `--deterministic-mode` sets, and what it says of an op that cannot follow."""

import os
from functools import partial

import pytest
import torch

from megatron_rl.ops.chunked_delta import fla_problem
from megatron_rl.ops.invariant_linear import batch_invariant
from megatron_rl.runtime.determinism import arithmetic, deterministic_algorithms
from tests.support.ranks import on_ranks
from tests.support.runs import train, try_train

LOSS = """
import torch

def loss(log_probs, advantages, **_):
    counts = torch.histc(log_probs.detach(), bins=2)
    return -log_probs * advantages / counts.sum()
"""


def state():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        os.environ.get("NCCL_ALGO"),
    )


def states_around_runs():
    torch._inductor.config.deterministic = True
    seen = [state()]
    for is_on in (True, False):
        with arithmetic(is_deterministic=is_on):
            seen.append(state())
    assert torch._inductor.config.deterministic
    return *seen, state()


def test_a_run_sets_the_libraries_up_and_puts_them_back():
    env = {"NCCL_ALGO": "Tree"}
    before, on, off, after = on_ranks(1, states_around_runs, device="pretend", env=env)
    assert before == after == (False, True, None, "Tree")
    assert (on, off) == ((True, False, ":4096:8", "Tree"), (False, False, None, "Tree"))


@pytest.mark.parametrize("mode", [batch_invariant, partial(deterministic_algorithms, True)])
def test_fla_is_kept_out_of_training_and_of_generation(mode):
    with mode():
        assert "by timing" in fla_problem(torch.device("cuda", 0), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.megatron
def test_an_op_that_cannot_repeat_names_the_flag(run_flags, tmp_path):
    (tmp_path / "own.py").write_text(LOSS)
    flags = [*run_flags, "--custom-loss-function-path", f"{tmp_path}/own.py:loss"]
    flags += ["--train-iters=1", "--grpo-prompts-per-step=1", "--rollout-max-response-len=1"]
    outcome = try_train(*flags, device="cuda")
    assert outcome.statuses == [1] and "Traceback" not in outcome.output
    assert "histc" in outcome.output and "pass --no-deterministic-mode" in outcome.output
    train(*flags, "--no-deterministic-mode", device="cuda")


def multiply_before_the_run():
    torch.ones(2, 2, device="cuda") @ torch.ones(2, 2, device="cuda")


@pytest.mark.slow
@pytest.mark.megatron
def test_a_process_that_started_cublas_too_early_is_told_so(run_flags):
    flags = [*run_flags, "--grpo-prompts-per-step=1", "--rollout-max-response-len=1"]
    outcome = try_train(*flags, device="pretend", prepare=multiply_before_the_run)
    assert outcome.statuses == [1] and "before this process first uses the GPU" in outcome.output
