"""Deals a rollout's groups to the replicas, so that one which finishes early takes more."""

import heapq
from collections.abc import Sequence

import torch

from megatron_rl.runtime.ranks import Ranks, stack_over


class Dealer:
    """Every replica has a copy, and all make the same deals from the room that each reports.

    No clock enters into a deal, as rounding may depend on which sequences share a batch. The room
    does depend on timing, but only for episodes whose tokens have the same bits in any batch.
    """

    def __init__(self, group_sizes: Sequence[int], replicas: Ranks) -> None:
        self._sizes, self._replicas = group_sizes, replicas
        self._dealt = 0

    @property
    def has_groups(self) -> bool:
        return self._dealt < len(self._sizes)

    def deal(self, room: int) -> list[int]:
        """Collective. Returns the next groups, for a replica with room for so many samples.

        A replica that is alone takes them all.
        """
        if self._replicas.size == 1:
            return self.deal_all()
        return self._deal(stack_over(self._replicas.group, torch.tensor([room]))[:, 0].tolist())

    def deal_all(self) -> list[int]:
        """Returns this replica's part of an even deal of all the groups."""
        return self._deal([sum(self._sizes)] * self._replicas.size)

    def _deal(self, rooms: list[int]) -> list[int]:
        """Gives each group in turn to the replica with the most room, while any has some."""
        emptiest_first = sorted((-room, replica) for replica, room in enumerate(rooms))
        own = []
        while self.has_groups and emptiest_first[0][0] < 0:
            fullness, replica = emptiest_first[0]
            heapq.heapreplace(emptiest_first, (fullness + self._sizes[self._dealt], replica))
            if replica == self._replicas.rank:
                own.append(self._dealt)
            self._dealt += 1
        return own
