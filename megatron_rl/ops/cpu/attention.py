"""Attention over KV pages and over packed segments, and the gated delta layer.

Paged attention reads the pages in place. It gives a token the same bits as training does, except
with latents, which training expands.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from megatron_rl.ops.delta_states import DeltaInputs, LayerStates
from megatron_rl.ops.native import launch
from megatron_rl.ops.pages import LayerPages, Spans
from megatron_rl.ops.segment_attention import Segment
from megatron_rl.ops.varlen_attention import check_paged_variant, check_variant

PAGE_SIZE = 16  # kLanes in csrc/tiles.h
DECODES_AS_IT_PREFILLS = True


def allocate(
    pages: int, kv_heads: int, dim: int, dtype: torch.dtype, device: torch.device, latent: int = 0
) -> tuple[Tensor, Tensor]:
    """A page's keys lie dimension by dimension, so that its tokens fill a vector's lanes.

    Latents serve as values too, so they lie token by token.
    """
    if latent:
        keys = torch.empty(pages, PAGE_SIZE, kv_heads, dim, dtype=dtype, device=device)
        return keys, keys[..., :latent]
    keys = torch.empty(pages, kv_heads, dim, PAGE_SIZE, dtype=dtype, device=device)
    values = torch.empty(pages, kv_heads, PAGE_SIZE, dim, dtype=dtype, device=device)
    return keys.permute(0, 3, 1, 2), values.permute(0, 2, 1, 3)


def prefill(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pages: LayerPages,
    spans: Spans,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    *,
    decodes: bool = False,
) -> Tensor:
    check_paged_variant(query, value, window, sinks)
    query, key = query.contiguous(), key.contiguous()
    (tokens, heads, dim), (_, kv_heads, value_dim) = query.shape, value.shape
    out = query.new_empty((tokens, heads, value_dim))
    tables = (pages.addresses, spans.table, spans.rows, len(spans.rows), spans.table.shape[1])
    if value_dim < dim:
        launch("latent_attention", query, key, out, *tables, heads, dim, value_dim, scale)
        return out
    sinks = None if sinks is None else sinks.to(query.dtype).contiguous()
    sizes = (kv_heads, heads // kv_heads, dim, window or 0, scale, decodes)
    launch("paged_attention", query, key, value.contiguous(), out, sinks, *tables, *sizes)
    return out


decode = partial(prefill, decodes=True)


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


def advance(
    inputs: DeltaInputs, states: LayerStates, sources: Tensor, targets: Tensor, bounds: Tensor
) -> Tensor:
    """Runs a gated delta layer token by token, in one call that updates the states in place."""
    mixed, decay, strength, taps, shape = inputs
    out = mixed.new_empty((len(mixed), shape.value_heads, shape.value_dim))
    tensors = (mixed, decay, strength, taps, out, states.addresses, sources, targets, bounds)
    heads = (shape.key_heads, shape.value_heads // shape.key_heads)
    widths = (shape.key_dim, shape.value_dim, shape.conv_width)
    launch("gated_delta", *tensors, len(sources), *heads, *widths)
    return out
