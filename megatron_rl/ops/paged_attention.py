"""Attention of new tokens over the pages of a KV cache: the interface, and its torch reference."""

import sys
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from megatron_rl.ops import blockwise_attention
from megatron_rl.ops.pages import CACHED, SHARED, SLOT, LayerPages, Spans
from megatron_rl.ops.selector import WIDEST_GPU_HEAD, Implementation, implementation, module_of
from megatron_rl.ops.varlen_attention import check_paged_variant

PAGE_SIZE = 16
DECODES_AS_IT_PREFILLS = False
GATHER_BYTES = 2**30
_WIDEST_TRITON_LATENT = 512


class AttendToPages(Protocol):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pages: LayerPages,
        spans: Spans,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor: ...


class PagedAttention(Protocol):
    """An implementation, which owns the size of a page and its layout.

    `prefill` and `decode` store all the batch's keys and values [tokens, KV heads, dim], and then
    attend with its queries [tokens, heads, dim]. `decode` takes one token a span, and reads
    nothing back from the device.

    With a `window`, a query sees only so many positions, its own included. A page that lies wholly
    before a span's windows is never read, so its entry in the table may be stale. Each of `sinks`
    [heads] is one more logit in its head's softmax, and has no value.

    With a `latent` width there is one KV head, and a value is the first so many numbers of its key.
    Only the keys are stored, and there is no window and no sink.
    """

    PAGE_SIZE: int
    DECODES_AS_IT_PREFILLS: bool  # Whether the two give a token the same bits.
    prefill: AttendToPages
    decode: AttendToPages

    def allocate(
        self,
        pages: int,
        kv_heads: int,
        dim: int,
        dtype: torch.dtype,
        device: torch.device,
        latent: int = 0,
    ) -> tuple[Tensor, Tensor]: ...


REFERENCE: Any = sys.modules[__name__]


def paged_attention_for(
    device: torch.device, dtype: torch.dtype, head_size: int, latent: int = 0
) -> PagedAttention:
    chosen = implementation("paged_attention", device, dtype, None if latent else head_size)
    if chosen == Implementation.TRITON and latent > _WIDEST_TRITON_LATENT:
        return REFERENCE
    return module_of("paged_attention", chosen) or REFERENCE


def allocate(
    pages: int,
    kv_heads: int,
    dim: int,
    dtype: torch.dtype,
    device: torch.device,
    latent: int = 0,
    page_size: int = PAGE_SIZE,
) -> tuple[Tensor, Tensor]:
    """Zeros, since a masked place still takes part in a product and must not hold a NaN."""
    if latent:
        keys = torch.zeros(pages, page_size, kv_heads, dim, dtype=dtype, device=device)
        return keys, keys[..., :latent]
    keys, values = torch.zeros(2, pages, page_size, kv_heads, dim, dtype=dtype, device=device)
    return keys, values


def prefill(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pages: LayerPages,
    spans: Spans,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    check_paged_variant(query, value, window, sinks)
    parts, size = [], pages.keys.shape[1]
    for slot, shared, cached, first, count, _ in spans.rows.tolist():
        oldest = 0 if window is None else max(0, shared + cached - window + 1)
        positions = torch.arange(oldest, shared + cached + count, device=query.device)
        places = _places_of(positions, shared, size)
        seen = spans.table[slot, places // size], places % size
        new, tokens = (seen[0][-count:], seen[1][-count:]), slice(first, first + count)
        _store(pages, new, key[tokens], value[tokens])
        parts.append((query[tokens], seen))
    return torch.cat(
        [
            _attend_causally(q, pages.keys[i], pages.values[i], scale, window, sinks)
            for q, i in parts
        ]
    )


def decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pages: LayerPages,
    spans: Spans,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    check_paged_variant(query, value, window, sinks)
    table, shared = spans.table[spans.rows[:, SLOT]], spans.rows[:, SHARED, None]
    size = pages.keys.shape[1]
    newest = (_own_start(shared, size) + spans.rows[:, CACHED, None]).long()
    _store(pages, (table.gather(1, newest // size)[:, 0], newest[:, 0] % size), key, value)
    capacity = table.shape[1] * size
    seen: tuple[Tensor, ...]
    if window is None:
        places = torch.arange(capacity, device=query.device)
        visible = (places < shared) | ((places >= _own_start(shared, size)) & (places <= newest))
        seen = (table * visible[:, ::size],)  # A stale entry may lie outside this cache.
    else:
        steps = torch.arange(1 - min(window, capacity), 1, device=query.device)
        positions = shared + spans.rows[:, CACHED, None] + steps
        visible, places = positions >= 0, _places_of(positions.clamp(min=0), shared, size)
        seen = table.gather(1, places // size), places % size

    # Every row's keys are gathered at the same width, so a few rows go at a time.
    step = max(1, GATHER_BYTES // (2 * visible.shape[1] * pages.keys[0, 0].nbytes))
    parts = zip(*(tensor.split(step) for tensor in (query, visible, *seen)), strict=True)
    return torch.cat([_attend_to_copies(q, pages, tuple(i), v, scale, sinks) for q, v, *i in parts])


def _own_start(shared: Any, page_size: int) -> Any:
    return (shared + page_size - 1) // page_size * page_size


def _places_of(positions: Tensor, shared: Any, page_size: int) -> Tensor:
    """A sequence's own tokens start on a fresh page."""
    return positions + (positions >= shared) * (_own_start(shared, page_size) - shared)


def _store(pages: LayerPages, places: tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> None:
    pages.keys[places] = key
    if value.shape[-1] == key.shape[-1]:
        pages.values[places] = value


def _attend_causally(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    is_wide = key.shape[-1] > WIDEST_GPU_HEAD  # torch would hold the whole matrix of weights.
    if window is not None or sinks is not None or is_wide or value.shape[-1] < key.shape[-1]:
        lengths = [(len(query), len(key))]
        plain = blockwise_attention.forward(query, key, value, lengths, scale, window)
        return blockwise_attention.add_sinks(*plain, sinks)[0].to(query.dtype)
    visible = query.new_ones((len(query), len(key)), dtype=torch.bool).tril(len(key) - len(query))
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    out = scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def _attend_to_copies(
    query: Tensor,
    pages: LayerPages,
    seen: tuple[Tensor, ...],
    visible: Tensor,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    rows, heads, dim = query.shape
    key, value = (t[seen].flatten(1, -3).transpose(1, 2) for t in (pages.keys, pages.values))
    # The heads that share a KV head go in as its queries, so no KV is repeated.
    grouped, mask = query.reshape(rows, key.shape[1], -1, dim), visible[:, None, None]
    if sinks is not None:  # A sink is the bias of one more token, whose key and value are zeros.
        key, value = pad(key, (0, 0, 0, 1)), pad(value, (0, 0, 0, 1))
        bias = torch.where(mask, torch.zeros_like(grouped[..., :1]), -torch.inf)
        mask = torch.cat([bias, sinks.view(key.shape[1], -1, 1).expand(rows, -1, -1, -1)], dim=3)
    out = scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
    return out.reshape(rows, heads, -1)
