"""An endless stream of rows, addressed by how many were drawn before."""

from functools import lru_cache
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from megatron_rl.util.keys import derive_seed, permutation

Row = TypeVar("Row", covariant=True)


class Rows(Protocol[Row]):
    def __len__(self) -> int: ...

    def __getitem__(self, place: int, /) -> Row: ...


class Stream(Generic[Row]):
    """Holds no cursor, so the same index always gives the same row."""

    def __init__(self, rows: Rows[Row], *, shuffle: bool, seed: int) -> None:
        self._rows = rows
        self._shuffle = shuffle
        self._seed = seed

    def row(self, index: int) -> Row:
        """Returns the row that is drawn after so many others, in whichever epoch that falls."""
        epoch, place = divmod(index, len(self._rows))
        if self._shuffle:
            place = int(_epoch_order(len(self._rows), self._seed, epoch)[place])
        return self._rows[place]


@lru_cache(maxsize=4)
def _epoch_order(count: int, seed: int, epoch: int) -> NDArray[np.intp]:
    return permutation(count, derive_seed(seed, "shuffle", epoch))
