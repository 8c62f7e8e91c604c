"""How a batch describes its KV pages to every implementation of attention.

A sequence's row of the page table lists the pages of its shared prefix, and then its own. Its own
tokens start on a fresh page, so the prefix's last page may be partly empty. Entries past the pages
in use hold stale numbers.
"""

from dataclasses import dataclass

from torch import Tensor

# The columns of `Spans.rows`. A span is a run of new tokens that continue one sequence.
SLOT = 0  # The sequence's row of the page table.
SHARED = 1  # The tokens in its prefix.
CACHED = 2  # Its own tokens before this span.
FIRST = 3  # Where the span starts among the batch's tokens.
COUNT = 4  # The span's tokens, at least one.
SIBLINGS = 5  # How many of the spans just before this one have the same prefix.
SPAN_COLUMNS = 6


@dataclass(frozen=True)
class Spans:
    """The spans cover the batch's tokens in order. In decoding, each has one token."""

    table: Tensor  # Contiguous int32 [slots, pages a sequence].
    rows: Tensor  # Contiguous int32 [spans, SPAN_COLUMNS].


@dataclass
class LayerPages:
    """One layer's cache. `keys` and `values` are indexed [page, place, KV head, dim].

    Kernels find the two through `addresses`, an int64 pair on the device that never moves. A
    recorded step therefore still works after the cache was freed and allocated elsewhere.
    """

    keys: Tensor
    values: Tensor
    addresses: Tensor
