"""Hands out the cache's blocks.

An owner lists its blocks of each kind in the order of its tokens. It holds only the last of its
window pages, as many as the footprint's limit. The entries before those are stale, and keep the
others in their columns of the table.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from megatron_rl.engine.capacity import KINDS, STATES, WINDOW_PAGES, Blocks, Footprint, pages_for
from megatron_rl.engine.sequences import Prefix, Sequence
from megatron_rl.image_tokens import alike_up_to


class Reuse(NamedTuple):
    """A prefix's first tokens are another's, so their blocks are copied and not computed."""

    source: Prefix
    prefix: Prefix
    tokens: int
    blocks: dict[int, tuple[list[int], list[int]]]  # By kind: the sources and the targets.


class BlockManager:
    """Allocates blocks. A sequence that has blocks also keeps those of its prefix allocated.

    A prefix that none holds stays cached for the rest of its group, until its blocks are needed.
    """

    def __init__(self, total: Blocks, footprint: Footprint) -> None:
        self.total, self.footprint = total, footprint
        self.free = list(total)  # By kind. It counts the blocks of idle prefixes too.
        self.kinds = [kind for kind in KINDS if footprint.limits[kind]]
        self._page_size, self._limits = footprint.page_size, footprint.limits
        # Block 0 of each kind is the spare one that padding writes to.
        self._unused = [list(range(count, 0, -1)) for count in total]
        self._idle: dict[Prefix, None] = {}  # The longest idle first.
        self._expiring: list[int] = []

    def has_room(self, sequence: Sequence, own_tokens: int, spare: Blocks) -> bool:
        """Returns whether the sequence could `grow` so far, and leave `spare` blocks free."""
        missing = self._missing(sequence, own_tokens)
        return all(count + spare[kind] <= self.free[kind] for kind, count in missing)

    def grow(self, sequence: Sequence, own_tokens: int) -> None:
        prefix = sequence.prefix
        for kind, count in self._missing(sequence, own_tokens):
            self.free[kind] -= count
        self._idle.pop(prefix, None)
        prefix.holders += not sequence.has_blocks
        for kind in self.kinds:
            for owner, tokens in ((prefix, len(prefix.tokens)), (sequence, own_tokens)):
                blocks = owner.blocks[kind]
                blocks += [
                    self._take(kind) for _ in range(self._needed(kind, tokens) - len(blocks))
                ]

    def add_page(self, sequence: Sequence) -> bool:
        """For a running sequence whose next input starts a page. Returns whether there was room."""
        column, blocks, limits = sequence.cached // self._page_size, sequence.blocks, self._limits
        growing = [kind for kind in self.kinds if len(blocks[kind]) == column < limits[kind]]
        for kind in growing:
            if not self.free[kind]:
                return False
        for kind in growing:
            self.free[kind] -= 1
            blocks[kind].append(self._take(kind))
        if limits[WINDOW_PAGES]:
            self.slide_window(sequence, sequence.cached + 1)
        return True

    def slide_window(self, owner: Prefix | Sequence, stop: int) -> int:
        """Finds window pages for the tokens from `cached` to `stop`. Returns how far they reach.

        One page follows another in place of the oldest, so the owner always gets on. A chunk that
        goes further still reads its old pages, and borrows free ones until `end_batch`.
        """
        pages, limit = owner.blocks[WINDOW_PAGES], self._limits[WINDOW_PAGES]
        while limit and (reach := len(pages) * self._page_size) < stop:
            if reach == owner.cached:
                pages.append(pages[-limit])
            elif self.free[WINDOW_PAGES]:
                self.free[WINDOW_PAGES] -= 1
                self._expiring.append(pages[-limit])
                pages.append(self._take(WINDOW_PAGES))
            else:
                return reach
        return stop

    def reusable(self, source: Prefix, prefix: Prefix) -> int:
        """Returns for how many of a prefix's tokens another's blocks can stand in.

        One is left, so that the prefix has a chunk in the batch that gets the copies.
        """
        ends = range(1, min(source.cached, len(prefix.tokens) - 1) + 1)
        tokens = bisect_left(ends, True, key=lambda n: source.tokens[:n] != prefix.tokens[:n])
        if prefix.images:
            tokens = min(tokens, alike_up_to(prefix.tokens, prefix.images, source.images))
        if STATES in self.kinds and tokens != source.cached:  # A state cannot go back.
            return 0
        slid_to = len(source.blocks[WINDOW_PAGES])
        is_past = slid_to > max(self._limits[WINDOW_PAGES], pages_for(self._page_size, tokens))
        return 0 if is_past else tokens

    def reuse(self, source: Prefix, prefix: Prefix, tokens: int) -> Reuse:
        """Takes a prefix that has blocks but no tokens in them, as far as the other's reach."""
        columns, pairs = pages_for(self._page_size, tokens), {}
        for kind in self.kinds:
            own, limit = prefix.blocks[kind], self._limits[kind]
            while kind == WINDOW_PAGES and len(own) < columns:
                own.append(own[-limit])
            pairs[kind] = source.blocks[kind][:columns][-limit:], own[:columns][-limit:]
        prefix.cached = tokens
        return Reuse(source, prefix, tokens, pairs)

    def end_batch(self) -> None:
        """Frees the pages that the batch's chunks leave behind their windows."""
        self._unused[WINDOW_PAGES] += self._expiring
        self.free[WINDOW_PAGES] += len(self._expiring)
        self._expiring.clear()

    def take_back(self, sequence: Sequence) -> None:
        if not sequence.has_blocks:
            return
        prefix = sequence.prefix
        prefix.holders -= 1
        for owner in (sequence,) if prefix.holders else (sequence, prefix):
            for kind in self.kinds:
                self.free[kind] += len(self.held(owner, kind))
        self._release(sequence)
        if not prefix.holders:
            self._idle[prefix] = None

    def forget_idle_prefixes(self) -> None:
        for prefix in list(self._idle):
            self._forget(prefix)

    def held(self, owner: Prefix | Sequence, kind: int) -> list[int]:
        return owner.blocks[kind][-self._limits[kind] :]

    def _needed(self, kind: int, tokens: int) -> int:
        return min(pages_for(self._page_size, tokens), self._limits[kind])

    def _missing(self, sequence: Sequence, own_tokens: int) -> Iterator[tuple[int, int]]:
        """Yields each kind, and the free blocks of it that the sequence would take."""
        shared = 0 if sequence.prefix.holders else len(sequence.prefix.tokens)
        for kind in self.kinds:
            own = max(self._needed(kind, own_tokens) - len(sequence.blocks[kind]), 0)
            yield kind, self._needed(kind, shared) + own

    def _take(self, kind: int) -> int:
        while not self._unused[kind]:
            self._forget(next(iter(self._idle)))
        return self._unused[kind].pop()

    def _forget(self, prefix: Prefix) -> None:
        del self._idle[prefix]
        self._release(prefix)

    def _release(self, owner: Prefix | Sequence) -> None:
        for kind in self.kinds:
            self._unused[kind] += self.held(owner, kind)
            owner.blocks[kind].clear()
        owner.cached = 0
