"""The softmax's share of the work on one block of logits [rows, width].

`columns` gives each row's target, and falls outside the block where another block holds it.
"""

import torch
from torch import Tensor

from megatron_rl.ops.selector import kernels_for


def summarise_logits(logits: Tensor, columns: Tensor, scale: float) -> Tensor:
    """fp32 [rows, 3]: the log of the block's mass, its mean logit, and the target's logit or 0."""
    kernels = kernels_for("logit_blocks", logits)
    if kernels is None:
        return summarise_logits_reference(logits, columns, scale)
    return kernels.summarise_logits(logits.contiguous(), columns.contiguous(), scale)


def summarise_logits_reference(logits: Tensor, columns: Tensor, scale: float) -> Tensor:
    z = logits.float() * scale
    inside, held = _inside(columns, z)
    mean = z.softmax(dim=1).mul_(z).sum(dim=1)
    return torch.stack([z.logsumexp(dim=1), mean, (z.gather(1, inside) * held)[:, 0]], dim=1)


def differentiate_logits(logits: Tensor, columns: Tensor, terms: Tensor, scale: float) -> Tensor:
    """The logits' gradient, for which they may be overwritten.

    `terms` is fp32 [rows, 4]: over the whole vocabulary, the log of the mass and the mean logit;
    then the gradients of the target's log-probability and of the entropy.
    """
    kernels = kernels_for("logit_blocks", logits)
    if kernels is None:
        return differentiate_logits_reference(logits, columns, terms, scale)
    logits, columns, terms = logits.contiguous(), columns.contiguous(), terms.contiguous()
    return kernels.differentiate_logits(logits, columns, terms, scale)


def differentiate_logits_reference(
    logits: Tensor, columns: Tensor, terms: Tensor, scale: float
) -> Tensor:
    # d log p(t) / dz = onehot(t) - p, and d entropy / dz = -p (z - mean z).
    log_mass, mean, d_target, d_entropy = terms.split(1, dim=1)
    z = logits.float() * scale
    d_z = (z - log_mass).exp_().mul_(z.sub_(mean).mul_(-d_entropy).sub_(d_target))
    inside, held = _inside(columns, z)
    return d_z.scatter_add_(1, inside, d_target * held).mul_(scale).to(logits.dtype)


def _inside(columns: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    clamped = columns.clamp(0, logits.shape[1] - 1)
    return clamped[:, None], (clamped == columns)[:, None]
