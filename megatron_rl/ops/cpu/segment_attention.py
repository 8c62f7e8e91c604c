"""Causal attention over packed segments, forward and backward."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from megatron_rl.ops.native import launch
from megatron_rl.ops.segment_attention import Segment


def segment_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment], scale: float
) -> Tensor:
    return _SegmentAttention.apply(query, key, value, segments, scale)


class _SegmentAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        segments: Sequence[Segment],
        scale: float,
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
        ctx.sizes = (len(table), key.shape[1], heads // key.shape[1], dim, scale)
        out = torch.empty_like(inputs[0])
        log_totals = query.new_empty(query.shape[:2], dtype=torch.float32)
        launch("segment_attention", *inputs, out, None, None, None, log_totals, table, *ctx.sizes)
        ctx.save_for_backward(*inputs, log_totals, table)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, log_totals, table = ctx.saved_tensors
        grads = [torch.empty_like(tensor) for tensor in inputs]
        tensors = (*inputs, d_out.contiguous(), *grads, log_totals, table)
        launch("segment_attention", *tensors, *ctx.sizes)
        return *grads, None, None
