"""Paged attention for a model of which only some layers have heads that the kernels take."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_rl.ops import paged_attention as reference
from megatron_rl.ops.pages import LayerPages, Spans


class MixedAttention:
    """Heads of the `sizes` go to the kernels, and others to torch. All have the kernels' page."""

    DECODES_AS_IT_PREFILLS = False

    def __init__(self, kernels: reference.PagedAttention, sizes: Collection[int]) -> None:
        self.PAGE_SIZE, self._kernels, self._sizes = kernels.PAGE_SIZE, kernels, sizes
        self.prefill: reference.AttendToPages = partial(self._attend, "prefill")
        self.decode: reference.AttendToPages = partial(self._attend, "decode")

    def allocate(
        self,
        pages: int,
        kv_heads: int,
        dim: int,
        dtype: torch.dtype,
        device: torch.device,
        latent: int = 0,
    ) -> tuple[Tensor, Tensor]:
        if dim in self._sizes:
            return self._kernels.allocate(pages, kv_heads, dim, dtype, device, latent)
        return reference.allocate(pages, kv_heads, dim, dtype, device, latent, self.PAGE_SIZE)

    def _attend(
        self,
        op: str,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pages: LayerPages,
        spans: Spans,
        *softmax: Any,
    ) -> Tensor:
        if query.shape[2] not in self._sizes:
            return getattr(reference, op)(query, key, value, pages, spans, *softmax)
        # For torch's sake, a decode step gets only the table's first columns.
        spans = Spans(spans.table.contiguous(), spans.rows)
        return getattr(self._kernels, op)(query, key, value, pages, spans, *softmax)
