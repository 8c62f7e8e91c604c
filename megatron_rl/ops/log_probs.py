"""Vocabulary-parallel log-probabilities and entropy, straight from hidden states."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.ops.linear import multiply
from megatron_rl.ops.listed_tokens import ListedTokens
from megatron_rl.ops.selector import kernels_for
from megatron_rl.runtime.ranks import stack_over

CPU_BLOCK_WIDTH, GPU_BLOCK_WIDTH = 2048, 16384
KEPT_BYTES = 2**28  # So many logits wait for backward, and the rest are computed again.


@dataclass(frozen=True)
class VocabShard:
    """The ids that this rank's output weight covers. Rows past `size` are padding."""

    first_id: int
    size: int
    group: dist.ProcessGroup | None = None
    banned: tuple[int, ...] = ()  # Ids that have no chance, in the sampler and the trainer alike.

    def without_banned(self, logits: Tensor, first_id: int, value: float = -1e30) -> Tensor:
        """Changes a block of logits in place. The entropy needs the value to be finite."""
        for column in (token - first_id for token in self.banned):
            if 0 <= column < logits.shape[1]:
                logits[:, column] = value
        return logits


def log_probs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    shard: VocabShard,
    temperature: float,
    low: Tensor | None = None,
    up: Tensor | None = None,
    listed: ListedTokens | None = None,
    *,
    cap: float | None = None,
) -> tuple[Tensor, ...]:
    """Both fp32 [rows]. The gradient of `hidden` is this shard's part; the caller sums them.

    An adapter adds `low` [rows, rank] times the transpose of `up` [ids, rank] to the logits. With
    `listed`, the log-probabilities of its slots and of its rest follow. A `cap` bounds the logits
    before the temperature divides them.
    """
    room = KEPT_BYTES if torch.is_grad_enabled() else 0
    given = hidden, weight, targets, shard, 1 / temperature, room, low, up, listed, cap
    return _BlockwiseLogProbs.apply(*given)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """Returns cap * tanh(logits / cap) in fp32, as bf16 would round the largest to one value."""
    return logits if cap is None else (logits.float() / cap).tanh_().mul_(cap)


class _BlockwiseLogProbs(torch.autograd.Function):
    """Walks the vocabulary in blocks, forward and backward, so logits take a bounded memory."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        shard: VocabShard,
        scale: float,
        room: int,
        low: Tensor | None,
        up: Tensor | None,
        listed: ListedTokens | None,
        cap: float | None,
    ) -> tuple[Tensor, ...]:
        parts = [hidden.new_tensor([-torch.inf, 0, 0], dtype=torch.float32).expand(len(hidden), 3)]
        rest, ctx.kept = parts[0][:, 0], {}
        slots = torch.zeros_like(listed.slots, dtype=torch.float32) if listed else None
        for block in _blocks(hidden, shard):
            first, raw = shard.first_id + block.start, _logits(hidden, weight, low, up, block)
            logits = shard.without_banned(capped(raw, cap), first)
            parts.append(summarise_logits(logits, targets - first, scale))
            if listed and slots is not None:
                slots += listed.slot_logits(logits, first)
                rest = rest.logaddexp(listed.rest_log_mass(logits, first, scale))
            if len(hidden) * block.stop * hidden.itemsize <= room:
                ctx.kept[block.start] = raw
        local = _merge(torch.stack(parts))
        log_mass, mean, target = _merge(stack_over(shard.group, local)).unbind(dim=1)
        outputs = [target - log_mass, log_mass - mean]
        if slots is not None:
            shards = stack_over(shard.group, torch.column_stack([rest, slots]))
            rest, slots = shards[:, :, 0].logsumexp(dim=0), shards[:, :, 1:].sum(dim=0)
            outputs += [slots * scale - log_mass[:, None], rest - log_mass]

        ctx.save_for_backward(hidden, weight, targets, log_mass, mean, low, up, rest)
        ctx.shard, ctx.scale, ctx.listed, ctx.cap = shard, scale, listed, cap
        return tuple(outputs)

    @staticmethod
    def backward(
        ctx: Any, d_log_prob: Tensor, d_entropy: Tensor, *d_listed: Tensor
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, log_mass, mean, low, up, rest = ctx.saved_tensors
        if listed := ctx.listed:
            # The kernel takes every term's share of the softmax as if it were the target's.
            d_slots, d_rest = d_listed
            more = d_slots.sum(dim=1) + d_rest
            d_log_prob, d_slots = d_log_prob + more, d_slots * ctx.scale
            d_slots[:, 0] -= more * ctx.scale
        terms = torch.stack([log_mass, mean, d_log_prob, d_entropy], dim=1)
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        if (d_weight := torch.empty_like(weight) if ctx.needs_input_grad[1] else None) is not None:
            d_weight[ctx.shard.size :] = 0
        d_low = d_up = None
        if low is not None:
            d_low, d_up = torch.zeros_like(low, dtype=torch.float32), torch.zeros_like(up)
        for block in _blocks(hidden, ctx.shard):
            first, logits = ctx.shard.first_id + block.start, ctx.kept.pop(block.start, None)
            if logits is None:
                logits = _logits(hidden, weight, low, up, block)
            logits = capped(logits, ctx.cap)
            slopes = ctx.cap and (logits / ctx.cap).square_().neg_().add_(1)
            logits = ctx.shard.without_banned(logits, first)
            of_rest = listed and listed.rest_gradient(logits, first, ctx.scale, rest, d_rest)
            d_logits = differentiate_logits(logits, targets - first, terms, ctx.scale)
            if listed:
                listed.add_gradients(d_logits, first, d_slots, of_rest)
            if ctx.cap:
                d_logits = d_logits.mul_(slopes).to(hidden.dtype)
            d_hidden += multiply(d_logits, weight[block])
            if d_weight is not None:
                multiply(d_logits.t(), hidden, out=d_weight[block])
            if d_low is not None and d_up is not None:
                d_low += d_logits @ up[block]
                d_up[block] = d_logits.t() @ low
        return d_hidden.to(hidden.dtype), d_weight, None, None, None, None, d_low, d_up, None, None


def _logits(
    hidden: Tensor, weight: Tensor, low: Tensor | None, up: Tensor | None, block: slice
) -> Tensor:
    logits = multiply(hidden, weight[block].t())
    return logits if low is None or up is None else logits.addmm_(low, up[block].t())


def _blocks(hidden: Tensor, shard: VocabShard) -> Iterator[slice]:
    # A CPU wants a block that stays in its cache, and a GPU wants few launches.
    width = CPU_BLOCK_WIDTH if hidden.is_cpu else GPU_BLOCK_WIDTH
    return (slice(start, min(start + width, shard.size)) for start in range(0, shard.size, width))


def _merge(parts: Tensor) -> Tensor:
    """Summaries [parts, rows, 3] to one summary [rows, 3]."""
    log_masses, means, targets = parts.unbind(dim=2)
    log_mass = log_masses.logsumexp(dim=0)
    # A shard of nothing but padding has no mass to share out.
    shares = torch.where(log_masses == -torch.inf, 0, (log_masses - log_mass).exp())
    return torch.stack([log_mass, (shares * means).sum(dim=0), targets.sum(dim=0)], dim=1)


def summarise_logits(logits: Tensor, columns: Tensor, scale: float) -> Tensor:
    """fp32 [rows, 3]: the log of the block's mass, its mean logit, and the target's logit or 0.

    `logits` is one block [rows, width]. `columns` gives each row's target, and falls outside the
    block where another block holds it.
    """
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
