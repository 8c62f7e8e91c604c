"""Vocabulary-parallel log-probabilities and entropy, straight from hidden states."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.runtime.ranks import stack_over


@dataclass(frozen=True)
class VocabShard:
    """The ids that this rank's output weight covers. Rows past `size` are padding."""

    first_id: int
    size: int
    group: dist.ProcessGroup | None = None


def log_probs_and_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, shard: VocabShard, temperature: float
) -> tuple[Tensor, Tensor]:
    """Both fp32 [rows]. The gradient of `hidden` is this shard's part; the caller sums them."""
    return _BlockwiseLogProbs.apply(hidden, weight, targets, shard, 1 / temperature)


class _BlockwiseLogProbs(torch.autograd.Function):
    """Walks the vocabulary in blocks, forward and backward, so the logits never exist at once."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, shard: VocabShard, scale: float
    ) -> tuple[Tensor, Tensor]:
        zeros = hidden.new_zeros(len(hidden), dtype=torch.float32)
        # For each block: the log of its mass, its mean logit, and the target's logit or 0.
        parts = [torch.stack([zeros - torch.inf, zeros, zeros])]
        for block, logits in _logit_blocks(hidden, weight, shard, scale):
            column, held = _columns(targets, shard, block)
            target = logits.gather(1, column)[:, 0] * held
            top = logits.amax(dim=1)
            weights = logits.sub_(top[:, None]).exp()
            mass = weights.sum(dim=1)
            mean = weights.mul_(logits).sum(dim=1) / mass + top
            parts.append(torch.stack([top + mass.log(), mean, target]))
        local = _merge(torch.stack(parts))
        log_mass, mean, target = _merge(stack_over(shard.group, local))

        ctx.save_for_backward(hidden, weight, targets, log_mass, mean)
        ctx.shard, ctx.scale = shard, scale
        ctx.set_materialize_grads(False)
        return target - log_mass, log_mass - mean

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, log_mass, mean = ctx.saved_tensors
        d_log_prob, d_entropy = grads
        d_target = torch.zeros_like(mean) if d_log_prob is None else d_log_prob * ctx.scale
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight)
        d_weight[ctx.shard.size :] = 0
        for block, logits in _logit_blocks(hidden, weight, ctx.shard, ctx.scale):
            # d log p(t) / dz = onehot(t) - p, and d entropy / dz = -p (z - mean z).
            factor = -d_target[:, None]
            if d_entropy is not None:
                factor = factor - (d_entropy * ctx.scale)[:, None] * (logits - mean[:, None])
            d_logits = logits.sub_(log_mass[:, None]).exp_().mul_(factor)
            column, held = _columns(targets, ctx.shard, block)
            d_logits = d_logits.scatter_add_(1, column, (d_target * held)[:, None]).to(weight.dtype)
            d_hidden += d_logits @ weight[block]
            torch.mm(d_logits.t(), hidden, out=d_weight[block])
        return d_hidden.to(hidden.dtype), d_weight, None, None, None


def _logit_blocks(
    hidden: Tensor, weight: Tensor, shard: VocabShard, scale: float
) -> Iterator[tuple[slice, Tensor]]:
    # A CPU wants a block that stays in its cache, and a GPU wants few launches.
    elements = 2**21 if hidden.is_cpu else 2**26
    width = min(max(elements // max(len(hidden), 1) // 128 * 128, 128), 16384)
    for start in range(0, shard.size, width):
        block = slice(start, min(start + width, shard.size))
        logits = (hidden @ weight[block].t()).float()
        yield block, logits if scale == 1 else logits.mul_(scale)


def _columns(targets: Tensor, shard: VocabShard, block: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the block, and whether the block holds it at all."""
    column = targets - (shard.first_id + block.start)
    clamped = column.clamp(0, block.stop - block.start - 1)
    return clamped[:, None], clamped == column


def _merge(parts: Tensor) -> Tensor:
    """[parts, 3, rows] to [3, rows]."""
    log_masses, means, targets = parts.unbind(dim=1)
    log_mass = log_masses.logsumexp(dim=0)
    # A shard of nothing but padding has no mass to share out.
    shares = torch.where(log_masses == -torch.inf, 0, (log_masses - log_mass).exp())
    return torch.stack([log_mass, (shares * means).sum(dim=0), targets.sum(dim=0)])
