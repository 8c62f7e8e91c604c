"""Causal attention over packed segments, each of which may continue a shared prefix."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from megatron_rl.ops.native import has_kernels, launch

VECTOR_LANES = 16


class Segment(NamedTuple):
    """A run of tokens. `prefix` is the place of an earlier, prefixless one that it sees."""

    length: int
    prefix: int | None = None


def segment_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment]
) -> Tensor:
    """`query` and the result are [tokens, heads, dim]; `key` and `value` may have fewer heads."""
    if has_kernels(query) and query.shape[-1] % VECTOR_LANES == 0:
        return _SegmentAttention.apply(query, key, value, segments)
    return segment_attention_reference(query, key, value, segments)


def segment_attention_reference(
    query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment]
) -> Tensor:
    lengths = [segment.length for segment in segments]
    queries, keys, values = (
        tensor.transpose(0, 1)[None].split(lengths, dim=2) for tensor in (query, key, value)
    )
    outputs = []
    for (length, prefix), q, k, v in zip(segments, queries, keys, values, strict=True):
        if prefix is None:
            out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            k, v = torch.cat([keys[prefix], k], dim=2), torch.cat([values[prefix], v], dim=2)
            causal = causal_lower_right(length, k.shape[2])
            out = scaled_dot_product_attention(q, k, v, causal, enable_gqa=True)
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)


class _SegmentAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment]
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
        ctx.sizes = (len(table), key.shape[1], heads // key.shape[1], dim)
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
        return *grads, None
