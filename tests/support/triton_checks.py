"""Inputs and comparisons that the Triton kernels' tests share."""

import torch
from hypothesis import strategies as st

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])


def randn(dtype, *shapes):
    generator = torch.Generator().manual_seed(len(shapes) + sum(shapes[0]))
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def assert_near(actual, expected, dtype):
    """Compares row by row, so that one wrong row cannot hide among many right ones."""
    assert actual.shape == expected.shape
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    error, size = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (error <= tolerance * (size + 0.1)).all()
