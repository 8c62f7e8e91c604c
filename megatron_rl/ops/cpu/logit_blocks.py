"""The softmax's share of the work on one block of logits."""

import torch
from torch import Tensor

from megatron_rl.ops.native import launch


def summarise_logits(logits: Tensor, columns: Tensor, scale: float) -> Tensor:
    out = logits.new_empty((len(logits), 3), dtype=torch.float32)
    launch("summarise_logits", logits, columns, out, *logits.shape, scale)
    return out


def differentiate_logits(logits: Tensor, columns: Tensor, terms: Tensor, scale: float) -> Tensor:
    launch("differentiate_logits", logits, columns, terms, *logits.shape, scale)
    return logits
