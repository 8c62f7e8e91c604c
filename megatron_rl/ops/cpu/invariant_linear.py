"""Batch-invariant products in fp32."""

import torch
from torch import Tensor

from megatron_rl.ops.cpu.linear import product


def by_head(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    out = x.new_empty((len(weight), len(x), weight.shape[1]))
    for head in range(len(weight)):
        product(x[:, head], weight[head].t(), out[head])
    return out.transpose(0, 1).to(dtype)
