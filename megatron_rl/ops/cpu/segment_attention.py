"""Causal attention over packed segments, forward and backward."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from megatron_rl.ops.attention_checks import check_variant
from megatron_rl.ops.native import launch
from megatron_rl.ops.segment_attention import Segment


def segment_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Sequence[Segment],
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    check_variant(query, window, sinks)
    sinks = None if sinks is None else sinks.to(query.dtype).contiguous()
    return _SegmentAttention.apply(query, key, value, sinks, segments, scale, window or 0)


class _SegmentAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        segments: Sequence[Segment],
        scale: float,
        window: int,
    ) -> Tensor:
        inputs = [tensor.contiguous() for tensor in (query, key, value)]
        starts = [0, *accumulate(segment.length for segment in segments)]
        if starts.pop() != len(query):
            raise ValueError(f"the segments do not cover the {len(query)} tokens")
        table = torch.tensor(
            [
                (start, length, -1 if prefix is None else prefix)
                for start, (length, prefix) in zip(starts, segments, strict=True)
            ]
        )
        _, heads, dim = query.shape
        ctx.sizes = (len(table), key.shape[1], heads // key.shape[1], dim, window, scale)
        out = torch.empty_like(inputs[0])
        log_totals = query.new_empty(query.shape[:2], dtype=torch.float32)
        no_grads, others = [None] * 4, (sinks, log_totals, table)
        launch("segment_attention", *inputs, out, *no_grads, *others, *ctx.sizes)
        ctx.save_for_backward(*inputs, *others)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, log_totals, table = ctx.saved_tensors
        grads = [torch.empty_like(tensor) for tensor in (query, key, value)]
        by_token = None if sinks is None else torch.empty_like(log_totals)
        tensors = (key, value, d_out.contiguous(), *grads, by_token, sinks, log_totals, table)
        launch("segment_attention", query, *tensors, *ctx.sizes)
        d_sinks = None if by_token is None else by_token.sum(dim=0).to(sinks.dtype)
        return *grads, d_sinks, None, None, None
