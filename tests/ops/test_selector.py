"""Which implementation each op gets."""

import pytest
import torch

from megatron_rl.ops.selector import OPS, best_implementation, implementation
from tests.support.ranks import launch, on_ranks
from tests.support.runs import command, try_train


def chosen(op, dtype, head_size):
    return str(implementation(op, torch.device("cpu"), dtype, head_size))


@pytest.mark.parametrize(
    ("kernels", "op", "dtype", "head_size", "expected"),
    [
        ("", "paged_attention", torch.float32, 256, "C++"),
        ("1", "paged_attention", torch.float32, 72, "torch"),
        ("1", "rowwise", torch.float64, None, "torch"),
        ("0", "rowwise", torch.float32, None, "torch"),
        ("triton", "paged_attention", torch.bfloat16, 72, "Triton"),
        ("triton", "paged_attention", torch.bfloat16, 512, "torch"),
    ],
)
def test_the_choice(kernels, op, dtype, head_size, expected):
    env = {"MEGATRON_RL_KERNELS": kernels}
    assert on_ranks(1, chosen, op, dtype, head_size, env=env) == expected


@pytest.mark.parametrize(
    ("kernels", "lines"),
    [("1", ["rowwise: C++", "experts: torch"]), ("triton", ["rowwise: Triton", "linear: torch"])],
)
def test_doctor_lists_every_op(kernels, lines):
    outcome = launch(1, command, ["doctor"], env={"MEGATRON_RL_KERNELS": kernels})
    assert outcome.statuses == [0], outcome.output
    assert all(text in outcome.output for text in [*lines, *(f"{op}: " for op in OPS)])
    assert "chunked delta rule  torch (fla needs a GPU)" in outcome.output


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"MEGATRON_RL_KERNELS": "trition"}, "use 0, 1 or triton"),
        ({"MEGATRON_RL_KERNELS": "triton", "TRITON_INTERPRET": "0"}, "needs TRITON_INTERPRET=1"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(run_flags, env, cause):
    outcome = try_train(*run_flags, env=env)
    assert outcome.statuses == [2] and cause in outcome.output and "Traceback" not in outcome.output


def choice_with_triton(version):
    import triton

    triton.__version__ = version
    best_implementation.cache_clear()
    return tuple(map(str, best_implementation(torch.device("cuda", 0))))


@pytest.mark.triton
@pytest.mark.long
def test_a_triton_that_cannot_compile_the_kernels_is_not_used():
    kind, why = on_ranks(1, choice_with_triton, "3.4.0", device="pretend")
    assert kind == "torch" and "Triton 3.4.0 cannot compile" in why
    assert on_ranks(1, choice_with_triton, "3.10.0+git12", device="pretend") == ("Triton", "")
