"""Causal attention over packed segments, each of which may continue a shared prefix."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention


class Segment(NamedTuple):
    """A run of tokens. `prefix` is the place of an earlier segment that all of them see."""

    length: int
    prefix: int | None = None


def segment_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment]
) -> Tensor:
    """`query` and the result are [tokens, heads, dim]; `key` and `value` may have fewer heads."""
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
