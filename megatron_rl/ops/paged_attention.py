"""Attention of one new token a sequence over the pages of a KV cache."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megatron_rl.ops.native import has_kernels, launch
from megatron_rl.ops.segment_attention import VECTOR_LANES

PAGE_SIZE = VECTOR_LANES
GATHER_BYTES = 2**30


def allocate_pages(
    pages: int, kv_heads: int, dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Keys and values, both indexed [page, place, KV head, dim], whatever their strides.

    Zeros, since a masked place still takes part in a product and must not hold a NaN.
    """
    keys, values = torch.zeros(2, pages, PAGE_SIZE, kv_heads, dim, dtype=dtype, device=device)
    if not reads_in_place(keys):
        return keys, values
    return (
        keys.view(pages, kv_heads, dim, PAGE_SIZE).permute(0, 3, 1, 2),
        values.view(pages, kv_heads, PAGE_SIZE, dim).permute(0, 2, 1, 3),
    )


def paged_attention(
    new: tuple[Tensor, Tensor, Tensor], cache: tuple[Tensor, Tensor], pages: Tensor, fills: Tensor
) -> Tensor:
    """Stores each row's new key and value, and attends with its new query [rows, heads, dim].

    `cache` is from `allocate_pages`. Row r sees the first `fills[r, i]` places of page
    `pages[r, i]`, and the last of them is the new token's. Both tables are contiguous int32,
    and `fills` ends in zeros where a row has fewer pages.
    """
    if not reads_in_place(new[0]):
        return paged_attention_reference(new, cache, pages, fills)
    query, key, value = new[0].contiguous(), new[1].contiguous(), new[2].contiguous()
    rows, heads, dim = query.shape
    out = torch.empty_like(query)
    sizes = (rows, key.shape[1], heads // key.shape[1], dim, pages.shape[1])
    launch("paged_attention", query, key, value, *cache, pages, fills, out, *sizes)
    return out


def paged_attention_reference(
    new: tuple[Tensor, Tensor, Tensor], cache: tuple[Tensor, Tensor], pages: Tensor, fills: Tensor
) -> Tensor:
    query, (keys, values) = new[0], cache
    last = (fills > 0).sum(dim=1, keepdim=True) - 1
    newest = (pages.gather(1, last)[:, 0], fills.gather(1, last)[:, 0] - 1)
    keys[newest], values[newest] = new[1], new[2]

    # Every row's pages are gathered at the widest one's width, so a few rows go at a time.
    step = max(1, GATHER_BYTES // (2 * pages.shape[1] * keys[0].nbytes))
    parts = zip(query.split(step), pages.split(step), fills.split(step), strict=True)
    return torch.cat([_attend_to_copies(cache, *part) for part in parts])


def _attend_to_copies(
    cache: tuple[Tensor, Tensor], query: Tensor, pages: Tensor, fills: Tensor
) -> Tensor:
    rows, _, dim = query.shape
    visible = torch.arange(PAGE_SIZE, device=query.device) < fills[:, :, None]
    key, value = (stored[pages].flatten(1, 2).transpose(1, 2) for stored in cache)
    # The heads that share a KV head go in as its queries, so no KV is repeated.
    grouped = query.reshape(rows, key.shape[1], -1, dim)
    out = scaled_dot_product_attention(grouped, key, value, visible.view(rows, 1, 1, -1))
    return out.reshape(query.shape)


def reads_in_place(tensor: Tensor) -> bool:
    return has_kernels(tensor) and tensor.shape[-1] % VECTOR_LANES == 0
