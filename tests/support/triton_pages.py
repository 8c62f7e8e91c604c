"""Paged caches for the Triton kernels' tests, with plain float64 attention to compare with."""

from dataclasses import dataclass

import torch

from megatron_rl.ops.pages import LayerPages, Spans
from megatron_rl.ops.triton.paged_attention import PAGE_SIZE, allocate
from tests.support.triton_checks import DEVICE


@dataclass
class Run:
    """Tokens that start on a fresh page: a prefix, or a sequence's own."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    pages: list[int]
    prefix: "Run | None"


class Cache:
    """Hands out shuffled pages. Whatever no token has filled holds NaN."""

    def __init__(self, heads, dtype, pages=128, latent=0):
        self.heads, self.dtype, self.latent = heads, dtype, latent
        self.generator = torch.Generator().manual_seed(sum(heads))
        self.free = torch.randperm(pages, generator=self.generator).tolist()
        self.stale = self.free.pop()
        keys, values = allocate(pages, *heads[1:], dtype, DEVICE, latent)
        addresses = torch.tensor([keys.data_ptr(), values.data_ptr()], device=DEVICE)
        self.layer = LayerPages(keys.fill_(torch.nan), values.fill_(torch.nan), addresses)

    def move(self):
        """Copies the cache to a new address, and spoils the old one."""
        old = self.layer.keys, self.layer.values
        self.layer.keys, self.layer.values = new = [tensor.clone() for tensor in old]
        self.layer.addresses.copy_(torch.tensor([tensor.data_ptr() for tensor in new]))
        for tensor in old:
            tensor.fill_(torch.nan)

    def add(self, length, cached, prefix=None):
        """Makes a run of `length` tokens, the first `cached` of which are in their pages."""
        queries, kv_heads, dim = self.heads
        drawn = torch.randn(length, queries + 2 * kv_heads, dim, generator=self.generator)
        pages = [self.free.pop() for _ in range(0, length, PAGE_SIZE)]
        run = Run(
            *drawn.to(DEVICE, self.dtype).split([queries, kv_heads, kv_heads], 1), pages, prefix
        )
        if self.latent:
            run.value = run.key[..., : self.latent]
        places = torch.arange(cached)
        where = torch.tensor(pages)[places // PAGE_SIZE], places % PAGE_SIZE
        self.layer.keys[where], self.layer.values[where] = run.key[:cached], run.value[:cached]
        return run

    def attend(self, attention, batch, scale, spare_columns=0, window=None, sinks=None):
        """Runs `attention` on (run, cached) pairs. The rest of each run's tokens are new."""
        lists = [self._page_list(run, cached, window) for run, cached in batch]
        width = max(map(len, lists)) + spare_columns
        table = [pages + [self.stale] * (width - len(pages)) for pages in reversed(lists)]
        rows, first, siblings = [], 0, 0
        for number, (run, cached) in enumerate(batch):
            follows = number and run.prefix and run.prefix is batch[number - 1][0].prefix
            siblings = siblings + 1 if follows else 0
            shared, count = len(run.prefix.key) if run.prefix else 0, len(run.key) - cached
            rows.append([len(batch) - 1 - number, shared, cached, first, count, siblings])
            first += count
        tensors = (torch.tensor(t, dtype=torch.int32, device=DEVICE) for t in (table, rows))
        spans = Spans(*tensors)
        # The inputs are views of one projection, as they are in a model.
        parts = [([r.query, r.key, r.key if self.latent else r.value], n) for r, n in batch]
        fused = torch.cat([torch.cat(tensors, 1)[n:] for tensors, n in parts])
        queries, kv_heads, _ = self.heads
        query, key, value = fused.split([queries, kv_heads, kv_heads], 1)
        value = key[..., : self.latent] if self.latent else value
        return attention(query, key, value, self.layer, spans, scale, window, sinks)

    def _page_list(self, run, cached, window):
        """A page that lies before every window of the span gets a stale entry."""
        shared = len(run.prefix.key) if run.prefix else 0
        floor = shared + cached + 1 - window if window else 0
        pages = (run.prefix.pages if run.prefix else []) + run.pages
        ends = [min(start + PAGE_SIZE, shared) for start in range(0, shared, PAGE_SIZE)]
        ends += [shared + (number + 1) * PAGE_SIZE for number in range(len(run.pages))]
        return [page if end > floor else self.stale for page, end in zip(pages, ends, strict=True)]


def decoding_batch(cache, groups):
    """`groups` pairs each prefix's length with the lengths of the sequences that continue it."""
    batch = []
    for shared, lengths in groups:
        prefix = cache.add(shared, shared) if shared else None
        batch += [(cache.add(length, length - 1, prefix), length - 1) for length in lengths]
    return batch


def plain_attention(batch, scale, window=None, sinks=None):
    results = []
    for run, cached in batch:
        parts = [run.prefix, run] if run.prefix else [run]
        query, group = run.query[cached:].double(), run.query.shape[1] // run.key.shape[1]
        key = torch.cat([part.key for part in parts]).double().repeat_interleave(group, 1)
        value = torch.cat([part.value for part in parts]).double().repeat_interleave(group, 1)
        scores = torch.einsum("qhd,khd->hqk", query, key) * scale
        hidden = torch.ones_like(scores[0], dtype=torch.bool).triu(len(key) - len(query) + 1)
        if window:
            hidden |= torch.ones_like(hidden).tril(len(key) - len(query) - window)
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(query), 1)], 2)
        weights = scores.softmax(-1)[..., : len(key)]
        results.append(torch.einsum("hqk,khd->qhd", weights, value))
    return torch.cat(results)
