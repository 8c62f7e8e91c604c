"""Where a sequence's images lie among its tokens, and which positions that gives them.

The placeholders of a sequence belong to its images in order, so no place needs to be stored.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatron_rl.errors import InputError
from megatron_rl.rows.images import Image, ImageLayout

Images = tuple[Image, ...]


class ImageRun(NamedTuple):
    """Rows of a batch that take an image's features, from its token `first` on."""

    image: Image
    first: int
    rows: NDArray[np.intp]


def layout_of(image: Image) -> ImageLayout:
    if image.layout is None:
        raise InputError("a sample's images must come from the generator that made its tokens")
    return image.layout


def places_of(tokens: ArrayLike, images: Sequence[Image]) -> list[NDArray[np.intp]]:
    """Returns each image's places. They are fewer than its tokens where the sequence is cut."""
    if not images:
        return []
    places = np.flatnonzero(np.asarray(tokens) == layout_of(images[0]).placeholder)
    return np.split(places, np.cumsum([layout_of(image).tokens for image in images]))[:-1]


def images_within(tokens: ArrayLike, images: Sequence[Image]) -> Images:
    """Takes the beginning of a sequence, and all of that sequence's images."""
    pairs = zip(images, places_of(tokens, images), strict=True)
    return tuple(image for image, places in pairs if len(places))


def alike_up_to(tokens: ArrayLike, images: Sequence[Image], others: Sequence[Image]) -> int:
    """Returns where a sequence shows its first image that another does not show there."""
    for number, places in enumerate(places_of(tokens, images)):
        if len(places) and tuple(others[number : number + 1]) != (images[number],):
            return int(places[0])
    return np.size(tokens)


def shift_after(images: Sequence[Image]) -> int:
    """Returns how far the position of text after these images is from its place.

    Under M-RoPE, an image takes only as many positions as its grid's longer side.
    """
    grids = (layout for layout in map(layout_of, images) if layout.columns)
    return sum(max(columns, tokens // columns) - tokens for _, tokens, columns in grids)


def position_shifts(tokens: ArrayLike, images: Sequence[Image]) -> NDArray[np.int64]:
    """Returns [tokens, 3]: how far a position is from the place, in time, height and width."""
    shifts = np.zeros((np.size(tokens), 3), np.int64)
    for image, places in zip(images, places_of(tokens, images), strict=True):
        if (columns := layout_of(image).columns) and len(places):
            numbers = np.arange(len(places))
            grid = np.stack([0 * numbers, numbers // columns, numbers % columns], axis=1)
            shifts[places] += grid - numbers[:, None]
            shifts[places[-1] + 1 :] += shift_after([image])
    return shifts


class BatchImages:
    """The images of a flat batch of so many rows, and what they do to its positions."""

    def __init__(self, rows: int) -> None:
        self.runs: list[ImageRun] = []
        self.shifts = np.zeros((rows, 3), np.int64)

    def add(self, row: int, tokens: ArrayLike, images: Images, start: int, stop: int) -> None:
        """The batch has this sequence's tokens from `start` to `stop`, from `row` on."""
        self.shifts[row : row + stop - start] = position_shifts(tokens, images)[start:stop]
        for image, places in zip(images, places_of(tokens, images), strict=True):
            first, last = places.searchsorted([start, stop])
            if first < last:
                self.runs.append(ImageRun(image, int(first), places[first:last] - start + row))

    def after(self, rows: int) -> "BatchImages":
        """Returns the same behind so many rows that have no image."""
        moved = BatchImages(rows + len(self.shifts))
        moved.shifts[rows:] = self.shifts
        moved.runs = [run._replace(rows=run.rows + rows) for run in self.runs]
        return moved

    def within(self, spans: Sequence[range]) -> "BatchImages":
        """Returns those of a batch that has only these rows, one span after another."""
        part, row = BatchImages(0), 0
        part.shifts = np.concatenate([self.shifts[span.start : span.stop] for span in spans])
        for span in spans:
            part.runs += self._runs_in(span, row)
            row += len(span)
        return part

    def _runs_in(self, span: range, row: int) -> Iterator[ImageRun]:
        for image, first, rows in self.runs:
            start, stop = rows.searchsorted([span.start, span.stop])
            if start < stop:
                yield ImageRun(image, first + int(start), rows[start:stop] - span.start + row)
