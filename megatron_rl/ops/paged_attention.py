"""Attention of one new token a sequence over the pages of a KV cache."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megatron_rl.ops.native import float_kernels_for


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, pages: Tensor, fills: Tensor
) -> Tensor:
    """`query` and the result are [rows, heads, dim].

    `keys` and `values` are contiguous [pages, page size, KV heads, dim]. Row r sees the first
    `fills[r, i]` tokens of page `pages[r, i]`; both tables are contiguous int32.
    """
    library = float_kernels_for(query)
    if library is None:
        return paged_attention_reference(query, keys, values, pages, fills)
    query = query.contiguous()
    rows, heads, dim = query.shape
    _, page_size, kv_heads, _ = keys.shape
    out = torch.empty_like(query)
    library.paged_attention(
        *(tensor.data_ptr() for tensor in (query, keys, values, pages, fills, out)),
        query.dtype == torch.bfloat16,
        rows,
        kv_heads,
        heads // kv_heads,
        dim,
        pages.shape[1],
        page_size,
        torch.get_num_threads(),
    )
    return out


def paged_attention_reference(
    query: Tensor, keys: Tensor, values: Tensor, pages: Tensor, fills: Tensor
) -> Tensor:
    rows, _, dim = query.shape
    _, page_size, kv_heads, _ = keys.shape
    visible = torch.arange(page_size, device=query.device) < fills[:, :, None]
    key, value = (cache[pages].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
    # The heads that share a KV head go in as its queries, so no KV is repeated.
    grouped = query.reshape(rows, kv_heads, -1, dim)
    out = scaled_dot_product_attention(grouped, key, value, visible.view(rows, 1, 1, -1))
    return out.reshape(query.shape)
