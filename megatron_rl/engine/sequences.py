"""Requests, and the sequences that the engine makes of them.

A prompt's last token starts the sequence's own pages, and the rest is a prefix that its group
shares. So prefill samples nothing, and no page or state is ever both shared and written. A prefix
that begins as a cached one does gets a copy of those pages.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_rl.engine.capacity import KINDS
from megatron_rl.image_tokens import Images
from megatron_rl.samples import FinishReason

BlocksByKind = tuple[list[int], ...]


def _no_blocks() -> BlocksByKind:
    return tuple([] for _ in KINDS)


@dataclass(frozen=True, kw_only=True)
class Turn:
    """How far to sample. With `keeps_pages`, the finished sequence stays cached for a next turn."""

    max_new_tokens: int
    stop: tuple[str, ...] = ()
    keeps_pages: bool = False
    sampled_before: int = 0  # The sequence's last tokens in which a stop string may have begun.


class Past(NamedTuple):
    """A sequence as it was, under other weights or in another generator."""

    prompt: tuple[int, ...]
    response: NDArray[np.int32]
    images: Images = ()


class Request(NamedTuple):
    """A new key starts a sequence with `tokens` as its prompt, and a known key appends them.

    So does a new key with a `past`. Without a turn, it says that the sequence is no longer needed.
    """

    key: int
    tokens: tuple[int, ...] = ()
    turn: Turn | None = None
    sample_id: int = 0
    seed: int = 0
    past: Past | None = None
    images: Images = ()  # Those that `tokens` show.


@dataclass(eq=False, slots=True)
class Prefix:
    """All but the last token of a prompt."""

    tokens: tuple[int, ...]
    number: int  # In order of arrival.
    blocks: BlocksByKind = field(default_factory=_no_blocks)
    cached: int = 0
    holders: int = 0
    forked_from: tuple["Prefix", ...] = ()  # Its sample's latest, which probably begin alike.
    images: Images = ()

    @property
    def key(self) -> tuple[tuple[int, ...], Images]:
        """Two images may have the same placeholders."""
        return self.tokens, self.images


@dataclass(eq=False, slots=True)
class Sequence:
    """`response` has everything after the prompt: sampled tokens, and any given between turns.

    Its own inputs are the prompt's last token and then the response. The input at place i draws
    the response's token i, and that place keys the noise.
    """

    sample_id: int
    noise_stream: int
    prefix: Prefix
    first_input: list[int]  # The prompt's last token.
    turn: Turn
    longest: int  # The response's length at which this turn ends.
    turn_start: int = 0
    response: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # NaN for a token that was given.
    listed: list[np.ndarray] = field(default_factory=list)  # By the sampler, in this turn.
    finish_reason: FinishReason | None = None

    images: Images = ()  # The prefix's, and then any in the response.
    shift: int = 0  # How far the position of its next token is from that token's place.
    # The rest is the scheduler's.
    blocks: BlocksByKind = field(default_factory=_no_blocks)
    cached: int = 0  # The own inputs in the blocks, once the batches in flight have run.
    slot: int | None = None  # Its row of the tables, while it runs.
    in_flight: int = 0

    @property
    def has_blocks(self) -> bool:
        return any(self.blocks)

    def inputs(self, start: int, stop: int) -> list[int]:
        first = [] if start else self.first_input
        return first + self.response[max(start - 1, 0) : stop - 1]

    def is_decoded(self, place: int) -> bool:
        """Whether a decode step may ever have taken this input, which lies before the last."""
        neighbours = self.log_probs[max(place - 1, 0) : place + 1]
        return not (place and all(map(math.isnan, neighbours)))
