"""Divides a replica's memory between the kinds of block, and refuses what cannot fit."""

import sys
from bisect import bisect_left
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

from megatron_rl.engine.capacity import KINDS, Blocks, Footprint
from megatron_rl.errors import InputError

SIZE_FLAG = "--inference-dynamic-batching-buffer-size-gb"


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
