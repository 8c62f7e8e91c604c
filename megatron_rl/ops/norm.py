"""The norm of a large tensor."""

import torch
from torch import Tensor


def accurate_norm(tensor: Tensor) -> Tensor:
    """torch's CPU norm sums in one fp32 run, which makes a gradient's norm depend on its layout."""
    flat = tensor.flatten()
    whole = len(flat) // 1024 * 1024
    rows = torch.cat([flat[:whole].view(-1, 1024).norm(dim=1), flat[whole:]])
    return rows.double().norm().to(tensor.dtype)
