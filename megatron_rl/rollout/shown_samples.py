"""Picks a few groups of each step for people to read."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_rl.batch.advantages import Advantages
from megatron_rl.batch.share import SampleShare
from megatron_rl.metrics.files import THUMBNAILS
from megatron_rl.models.codec import Codec
from megatron_rl.record import Record
from megatron_rl.rows.images import Image
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.util.secrets import masked
from megatron_rl.util.text import excerpt

_LONGEST = 20_000  # Characters of a label. Tests of code can take megabytes.
_THUMBNAIL_SIDE = 256
_IMAGES = "images"
Row = dict[str, Any]


class TokenValues(NamedTuple):
    """A sample's trained tokens in the order of their sampling, with the critic's value of each."""

    tokens: NDArray[np.int32]
    values: NDArray[np.float64]
    mean_advantage: float


@dataclass(frozen=True)
class ShownSamples:
    """Every rank has the places. Only the first has their rows, and writes them."""

    places: Sequence[int] = ()
    rows: Mapping[int, Row] = field(default_factory=dict)
    codec: Codec | None = None
    write: Callable[[list[Row]], None] | None = None

    @classmethod
    def of(
        cls,
        samples: SampleShare,
        advantages: Advantages,
        groups: int,
        ranks: Ranks,
        codec: Codec,
        write: Callable[[list[Row]], None] | None,
    ) -> "ShownSamples":
        """Collective. It takes each task's first groups, which no layout changes."""
        places, shown = [], Counter[str]()
        for group in samples.table.groups():
            shown[task := samples.table.task[group[0]]] += 1
            places += group if shown[task] <= groups else []
        found = samples.fetch_as(_row, places if ranks.rank == 0 else [], ranks)
        values = dict(zip(advantages.places, advantages.values, strict=True))
        size = {"step_samples": len(samples.table)}
        rows: dict[int, Row] = {
            p: found[p] | {"advantage": values.get(p)} | size for p in places if p in found
        }
        logged: set[str] = set()
        for row in rows.values():  # A step's first line that shows an image has its thumbnail.
            if new := [image for image in row.pop(_IMAGES) if image.digest not in logged]:
                row[THUMBNAILS] = {image.digest: _thumbnail(image) for image in new}
                logged.update(row[THUMBNAILS])
        return cls(places, rows, codec, write)

    def log(self, values: Mapping[int, TokenValues] | None = None) -> None:
        """With a critic, a sample's advantage is the mean of its tokens'."""
        if self.write:
            rows = self.rows.items()
            self.write(
                [row if values is None else row | self._of(values.get(p)) for p, row in rows]
            )

    def _of(self, own: TokenValues | None) -> Row:
        if own is None or self.codec is None:
            return {"advantage": None}
        texts = [self.codec.decode([token], special_tokens=True) for token in own.tokens.tolist()]
        if masked(whole := "".join(texts)) != whole:  # In pieces, a secret would not be found.
            texts = ["*"] * len(texts)
        rounded = [float(f"{value:.4g}") for value in own.values]
        return {"advantage": own.mean_advantage, "tokens": texts, "values": rounded}


def _row(record: Record) -> Row:
    own = record.info
    return {
        **({"task": own.task} if own.task else {}),
        "group": own.group_index,
        "index": own.index,
        "prompt": own.prompt,
        "label": own.label if len(str(own.label)) <= _LONGEST else excerpt(own.label, _LONGEST),
        "response": own.response,
        "reward": own.reward,
        "finish_reason": own.finish_reason,
        "response_tokens": record.sampled_length,
        "conversations": own.messages and [one.info.messages for one in record.segments()],
        "outcome": own.outcome,
        "failure": own.failure,
        _IMAGES: record.all_images,
    }


def _thumbnail(image: Image) -> str:
    """Returns a JPEG in base64."""
    small, file = image.pil(), io.BytesIO()
    small.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    small.save(file, "JPEG", quality=70)
    return base64.b64encode(file.getvalue()).decode()
