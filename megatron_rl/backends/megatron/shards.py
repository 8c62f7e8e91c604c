"""How one Megatron parameter, on one rank, is made of Hugging Face tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    """A rectangle of a Hugging Face tensor. A vector counts as one column."""

    part: str
    top: int
    left: int
    rows: int
    columns: int


@dataclass(frozen=True)
class ParameterSpec:
    """A rank's shard is its slice of each part along `axis`, joined along the rows.

    With `groups`, the parts' rows interleave by group, as Megatron lays out QKV. Where the ranks
    outnumber the groups, they cut each group's rows into equal runs, whatever those hold.
    """

    parts: Mapping[str, tuple[int, ...]]  # Hugging Face names and whole shapes.
    axis: int | None = None  # None: every TP rank has all of it.
    groups: int | None = None
    is_vocabulary: bool = False  # Rows are padded before they are sharded.
    is_expert: bool = False
    in_fp32: bool = False  # Whatever the model's precision, since published folders keep it so.

    def read_shard(self, tensors: dict[str, Any], rank: int, size: int, rows: int) -> Tensor:
        """`tensors` may be lazy slices, of which only this rank's part is read."""
        if self.axis is None:
            return torch.cat([tensors[name][:] for name in self.parts])
        if self.is_vocabulary:
            ((name, shape),) = self.parts.items()
            start, stop = (min(rows * place, shape[0]) for place in (rank, rank + 1))
            real = tensors[name][start:stop] if start < stop else tensors[name][:1][:0]
            return torch.cat([real, real.new_zeros(rows - len(real), shape[1])])
        if self.groups and self.groups < size:
            boxes = self.boxes(rank, size, rows)
            return torch.cat([tensors[box.part][box.top : box.top + box.rows] for box in boxes])
        pieces = []
        for name, shape in self.parts.items():
            width = shape[self.axis] // size
            span = slice(width * rank, width * (rank + 1))
            pieces.append(tensors[name][:, span] if self.axis else tensors[name][span])
        groups = self.groups // size if self.groups else 1
        return torch.cat([piece.unflatten(0, (groups, -1)) for piece in pieces], 1).flatten(0, 1)

    def shard_shape(self, size: int, padded_vocab_size: int) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        rows = padded_vocab_size if self.is_vocabulary else sum(shape[0] for shape in shapes)
        whole = (rows, *shapes[0][1:])
        return tuple(n // size if axis == self.axis else n for axis, n in enumerate(whole))

    def real_rows(self, rank: int, size: int, rows: int) -> int:
        """How many of the shard's rows are not padding."""
        (height, *_), *_ = self.parts.values()
        return min(max(height - rank * rows, 0), rows) if self.is_vocabulary else rows

    def boxes(self, rank: int, size: int, rows: int) -> Iterator[Box]:
        """Yields what the shard's rows hold, from the first on. Any further rows are padding."""
        rank, size = (0, 1) if self.axis is None else (rank, size)
        groups = self.groups or size
        if groups < size:
            yield from self._boxes_within_a_group(rank, size // groups, groups, rows)
            return
        for group in range(groups // size * rank, groups // size * (rank + 1)):
            for name, shape in self.parts.items():
                height, width = (*shape, 1)[:2]
                if self.axis == 1:
                    yield Box(name, 0, width // size * rank, height, width // size)
                    continue
                step = rows if self.is_vocabulary else height // groups
                if step * group < height:
                    yield Box(name, step * group, 0, min(step, height - step * group), width)

    def _boxes_within_a_group(
        self, rank: int, sharers: int, groups: int, rows: int
    ) -> Iterator[Box]:
        group, place = divmod(rank, sharers)
        start = rows * place  # From the top of the next part's rows in this group.
        for name, shape in self.parts.items():
            height, width = shape[0] // groups, (*shape, 1)[1]
            first, stop = max(start, 0), min(start + rows, height)
            if first < stop:
                yield Box(name, height * group + first, 0, stop - first, width)
            start -= height

    def split_shards(self, shards: Sequence[Tensor]) -> dict[str, Tensor]:
        """Turns every TP rank's shard back into the whole tensors, without padding."""
        if len(self.parts) == 1:
            ((name, shape),) = self.parts.items()
            whole = shards[0] if self.axis is None else torch.cat(list(shards), self.axis)
            return {name: whole[: shape[0]]}
        groups = self.groups or len(shards)
        rows = [shape[0] // groups for shape in self.parts.values()]
        pieces = torch.cat(list(shards)).unflatten(0, (groups, -1)).split(rows, dim=1)
        return {name: piece.flatten(0, 1) for name, piece in zip(self.parts, pieces, strict=True)}
