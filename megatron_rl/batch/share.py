"""A step's samples, each held by one rank, and the exchange that moves them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeVar

import numpy as np

from megatron_rl.batch.table import SampleTable
from megatron_rl.record import Record
from megatron_rl.rows.images import Image
from megatron_rl.runtime.ranks import Ranks

T = TypeVar("T")

_PIECE_TOKENS = 2**20


@dataclass(frozen=True)
class SampleShare:
    """The whole step's table, and this rank's own samples by their places in it.

    A method that takes `ranks` is collective over them. They are those that `table.owner` counts.
    """

    table: SampleTable
    own: Mapping[int, Record]

    @classmethod
    def gather(cls, own: Mapping[int, Record], ranks: Ranks, first_rank: int = 0) -> "SampleShare":
        """Every place from 0 up is on one rank. `first_rank` is the owner number of the first."""
        parts = ranks.gather((list(own), SampleTable.of(own.values(), first_rank + ranks.rank)))
        places = [place for theirs, _ in parts for place in theirs]
        if sorted(places) != list(range(len(places))):
            raise RuntimeError("a sample of this step is missing, or is on more than one rank")
        table = SampleTable.joined([table for _, table in parts])
        return cls(table.select(np.argsort(places).tolist()), own)

    @classmethod
    def joined(cls, shares: Sequence["SampleShare"]) -> "SampleShare":
        own: dict[int, Record] = {}
        first = 0
        for share in shares:
            own |= {first + place: sample for place, sample in share.own.items()}
            first += len(share.table)
        return cls(SampleTable.joined([share.table for share in shares]), own)

    def select(self, places: Sequence[int]) -> "SampleShare":
        own = {new: self.own[old] for new, old in enumerate(places) if old in self.own}
        return SampleShare(self.table.select(places), own)

    def table_alone(self) -> "SampleShare":
        """Returns the share of a rank that owns no sample."""
        return replace(self, own={})

    def fetch(self, places: Iterable[int], ranks: Ranks) -> dict[int, Record]:
        """Returns the samples that this rank asks for. Each rank may ask for others, or none."""
        return self.fetch_as(lambda sample: sample, places, ranks)

    def fetch_bare(
        self, places: Iterable[int], ranks: Ranks, *, with_pixels: bool = True
    ) -> dict[int, list[Record]]:
        """Like `fetch`, but only each segment's tokens, columns and images travel, and no text.

        Without `with_pixels`, this rank gets only the images' layouts.
        """

        def answer(asked: tuple[int, bool]) -> list[Record]:
            whole = self.own[asked[0]]
            return (
                whole if asked[1] else whole.with_each_image(Image.without_data)
            ).bare_segments()

        holders = {(place, with_pixels): int(self.table.owner[place]) for place in places}
        return {place: found for (place, _), found in ranks.fetch(holders, answer).items()}

    def pieces_on_rank_0(self, ranks: Ranks) -> Iterator[list[Record]]:
        """Yields all the samples in order, a few at a time. Other ranks get as many empty lists."""
        lengths = self.table.prompt_length + self.table.response_length
        numbers = (np.cumsum(lengths) // _PIECE_TOKENS).tolist()
        for _, piece in groupby(range(len(numbers)), numbers.__getitem__):
            places = list(piece) if ranks.rank == 0 else []
            found = self.fetch(places, ranks)
            yield [found[place] for place in places]

    def fetch_as(
        self, part: Callable[[Record], T], places: Iterable[int], ranks: Ranks
    ) -> dict[int, T]:
        """Like `fetch`, but only what `part` makes of each sample travels."""
        holders = {place: int(self.table.owner[place]) for place in places}
        return ranks.fetch(holders, lambda place: part(self.own[place]))
