"""Inputs and checks that the tests of the CPU's kernels share."""

import numpy as np
import torch
from hypothesis import strategies as st
from torch.nn import functional

from megatron_rl.ops.native import INSTRUCTION_SETS
from megatron_rl.ops.pages import Spans
from megatron_rl.ops.segment_attention import Segment

DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
SCALE = 0.17
BEST_INSTRUCTIONS = INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), 0)


def randn(dtype, *shapes):
    generator = torch.Generator().manual_seed(len(shapes) + sum(shapes[0]))
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def plain_glu(x, gelu):
    gate, value = x.chunk(2, dim=-1)
    return (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * value


def check_with_gradients(function, plain, inputs):
    """Gradients are those of a random mixture of the outputs."""
    results = []
    for run, values in ((function, inputs), (plain, [tensor.double() for tensor in inputs])):
        leaves = [tensor.detach().requires_grad_() for tensor in values]
        out = run(*leaves)
        (mixture,) = randn(torch.bfloat16, out.shape)
        results.append([out, *torch.autograd.grad(out, leaves, mixture.to(out.dtype))])
    tolerance = 2e-5 if inputs[0].dtype == torch.float32 else 3e-2
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= tolerance * (expected.norm() + 1)


@st.composite
def segment_lists(draw):
    segments = []
    for _ in range(draw(st.integers(1, 3))):
        root = len(segments)
        segments.append(Segment(draw(st.integers(1, 70))))
        for length in draw(st.lists(st.integers(1, 40) | st.integers(90, 100), max_size=4)):
            segments.append(Segment(length, draw(st.integers(root, len(segments) - 1))))
    return segments


def visible_places(segments):
    """Returns whether each token sees each other one, and the tokens' positions."""
    sees = torch.eye(len(segments), dtype=torch.bool)
    for place, (_, prefix) in enumerate(segments):
        sees[place] |= False if prefix is None else sees[prefix]
    owner = torch.repeat_interleave(torch.tensor([segment.length for segment in segments]))
    visible = sees[owner][:, owner].tril()
    return visible, visible.sum(dim=1) - 1


def spans_of(table, *rows):
    """Each row has a slot, and the counts of shared, cached and new tokens."""
    firsts = np.cumsum([0] + [row[3] for row in rows])
    spans = [(*row[:3], first, row[3], 0) for row, first in zip(rows, firsts, strict=False)]
    tables = (torch.tensor(values, dtype=torch.int32) for values in (table, spans))
    return Spans(*tables)
