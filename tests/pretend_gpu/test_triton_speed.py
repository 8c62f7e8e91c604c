"""The shortcuts in Triton's interpreter change no bit of a kernel's result."""

import pytest
import torch

from tests.support.ranks import on_ranks

pytestmark = pytest.mark.triton


def run_kernels(device):
    from megatron_rl.ops.triton import gumbel_draw, rowwise

    torch.manual_seed(0)
    x, weight = torch.randn(5, 48).to(device), torch.randn(48).to(device)
    keys = torch.randint(-(2**31), 2**31, (5, 2), dtype=torch.int32).to(device)
    results = []
    for scale in (1, -3):  # A shortcut is taken from the second use on.
        results += [rowwise.rms_norm(x * scale, weight, 1e-6), rowwise.swiglu(x * scale)]
        results.append(gumbel_draw.gumbel_draw(x * scale, keys, x[:, 0] - 1, 1000, 0.7))
    return [result.tolist() for result in results]


def test_kernels_give_what_the_plain_interpreter_gives():
    assert on_ranks(1, run_kernels, "cuda", device="pretend") == on_ranks(1, run_kernels, "cpu")
