"""Sizes the cache: what each layer keeps, the blocks that tokens take, and how many blocks fit."""

import sys
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from operator import le, mul
from typing import NamedTuple

from megatron_rl.errors import InputError
from megatron_rl.image_tokens import Images
from megatron_rl.ops.delta_states import DeltaShape

PREFILL_TOKENS = 4096
KINDS = PAGES, WINDOW_PAGES, STATES = range(3)
_UNLIMITED = 2**40

SIZE_FLAG = "--inference-dynamic-batching-buffer-size-gb"


@dataclass(frozen=True)
class KeysAndValues:
    """With a `window`, a token sees that many tokens, its own included."""

    kv_heads: int
    head_dim: int
    window: int | None = None


@dataclass(frozen=True)
class Latents:
    """One key of `rank + rope_dim` numbers for all the heads. Its first `rank` are the value."""

    rank: int
    rope_dim: int


LayerShape = KeysAndValues | Latents | DeltaShape


class Blocks(NamedTuple):
    """A number for each kind of block. One block serves all the layers of its kind."""

    pages: int = 0  # For layers that see the whole past.
    window_pages: int = 0
    states: int = 0

    def fit_in(self, room: Iterable[int]) -> bool:
        return all(map(le, self, room))


def kind_of(shape: LayerShape) -> int:
    if isinstance(shape, DeltaShape):
        return STATES
    return WINDOW_PAGES if isinstance(shape, KeysAndValues) and shape.window else PAGES


def pages_for(page_size: int, *runs: int) -> int:
    """Returns the pages for these runs of tokens, each of which starts on a fresh page."""
    return sum(-(-tokens // page_size) for tokens in runs)


@dataclass(frozen=True)
class Footprint:
    """A run of tokens takes one block of each kind for each of its pages, up to `limits`."""

    page_size: int
    limits: Blocks

    @classmethod
    def of(cls, shapes: Collection[LayerShape], page_size: int) -> "Footprint":
        """Takes the whole model's layers, so that every stage of a pipeline counts alike."""
        kinds = set(map(kind_of, shapes))
        windows = {s.window for s in shapes if isinstance(s, KeysAndValues) and s.window}
        if len(windows) > 1:
            raise ValueError(f"the cache serves one size of window, and not {sorted(windows)}")
        # A page is written while those before it hold the rest of its first token's window.
        window_pages = 1 + pages_for(page_size, windows.pop() - 1) if windows else 0
        limits = Blocks(_UNLIMITED if PAGES in kinds else 0, window_pages, int(STATES in kinds))
        return cls(page_size, limits)

    def blocks_for(self, *runs: int) -> Blocks:
        pages = [pages_for(self.page_size, tokens) for tokens in runs]
        return Blocks(*(sum(min(count, limit) for count in pages) for limit in self.limits))

    def headroom(self, running: int) -> Blocks:
        """Returns the blocks that a new sequence must leave free, lest it be preempted at once."""
        return Blocks(*(running // 2 if limit > 1 else 0 for limit in self.limits))

    def blocks_to_run(
        self,
        prompts: list[tuple[int, ...]],
        response_tokens: int,
        max_running: int,
        images: Sequence[Images] = (),
    ) -> Blocks:
        """Returns enough blocks that no sequence ever waits for one. `images` are by prompt."""
        running, distinct = min(len(prompts), max_running), set(zip_longest(prompts, images))
        prefixes = sorted((len(prompt) - 1 for prompt, _ in distinct), reverse=True)[:running]
        return self.without_waiting(prefixes, [response_tokens] * running)

    def most_blocks(self, max_running: int) -> Blocks:
        """Returns `blocks_to_run` for prompts and responses of any length."""
        return self.without_waiting([_UNLIMITED] * max_running, [_UNLIMITED] * max_running)

    def without_waiting(self, prefixes: list[int], responses: list[int]) -> Blocks:
        """Returns the blocks that these prefixes and responses need in order to all run at once."""
        held = self.blocks_for(*prefixes, *responses)
        # While its chunk is computed, a prefix borrows the pages that it has beyond a window's.
        beyond = pages_for(self.page_size, *prefixes) - self.blocks_for(*prefixes).window_pages
        borrowed = min(beyond, pages_for(self.page_size, PREFILL_TOKENS))
        spare = Blocks(window_pages=borrowed if self.limits.window_pages else 0)
        return Blocks(*map(sum, zip(held, self.headroom(len(responses)), spare, strict=True)))


class RankMemory(NamedTuple):
    """The bytes that a rank's cache may take, and those that a block of each kind takes there."""

    allowed: float
    block_bytes: Blocks

    def bytes_of(self, blocks: Blocks) -> int:
        """The spare state that padding writes to is large enough to count. A spare page is not."""
        return sum(map(mul, blocks, self.block_bytes)) + self.block_bytes.states


@dataclass(frozen=True)
class Budget:
    """The memory of all the ranks of a replica, which must have the same numbers of blocks."""

    ranks: list[RankMemory]

    def holds(self, blocks: Blocks) -> bool:
        return all(rank.bytes_of(blocks) <= rank.allowed for rank in self.ranks)

    def divide(self, least: Blocks, most: Blocks) -> Blocks:
        """Gives each kind the same bytes, but no more blocks than `most` nor fewer than `least`.

        The responses' lengths are not known yet. Whatever they are, neither of two kinds gets less
        than half of what would suit them best. `least` counts only if it fits.
        """
        floors = least if self.holds(least) else Blocks()
        sizes = [sum(rank.block_bytes[kind] for rank in self.ranks) or 1 for kind in KINDS]

        def bought_with(share: int) -> Blocks:
            return Blocks(*(min(max(share // sizes[k], floors[k]), most[k]) for k in KINDS))

        shares = range(sys.maxsize)
        too_much = bisect_left(shares, True, key=lambda share: not self.holds(bought_with(share)))
        return bought_with(max(too_much - 1, 0))


class LongestRequests:
    """Remembers the blocks that the checked requests need, which a division must provide."""

    def __init__(self, footprint: Footprint) -> None:
        self.blocks = Blocks()
        self._footprint = footprint

    def check(self, prompt_tokens: int, response_tokens: int, budget: Budget) -> None:
        needed = self._footprint.blocks_for(prompt_tokens - 1, response_tokens)
        request = f"a prompt of {prompt_tokens} tokens and a response of up to {response_tokens}"
        if not budget.holds(needed):
            rank = min(budget.ranks, key=lambda rank: rank.allowed - rank.bytes_of(needed))
            raise InputError(
                f"{request} need {rank.bytes_of(needed) / 2**30:.3g} GB of KV cache, which has "
                f"{rank.allowed / 2**30:.3g}; raise {SIZE_FLAG}"
            )
        both = Blocks(*map(max, needed, self.blocks))
        self.blocks = both if budget.holds(both) else needed
