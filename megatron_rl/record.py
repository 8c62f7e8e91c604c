"""The one form that a sample has inside a run, from the generator to the micro-batch."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatron_rl.errors import InputError
from megatron_rl.image_tokens import Images, images_within
from megatron_rl.rows.images import Image
from megatron_rl.samples import Fault, Routes, Sample

# The columns that a `Sample` also has, under the same names.
LOSS_MASK = "loss_mask"  # Without it, the whole response is trained on.
ROLLOUT_LOG_PROBS = "rollout_log_probs"
ROUTES = "routes"
WEIGHT_VERSIONS = "weight_versions"  # Of the weights that sampled each token; -1 if it was given.

TURNS = "turns"  # The number of the turn that sampled each token, where an episode has forked.
# What the sampler could have drawn at each place, for sampling replay and score centering.
TOP_TOKENS = "top_tokens"  # The likeliest of those, and then -1.
TOP_LOG_PROBS = "top_log_probs"  # Theirs, before top-p and top-k.
KEPT_LOG_MASS = "kept_log_mass"  # The log of the probability that top-p and top-k kept.
KEPT_FLOOR = "kept_floor"  # A token that is not listed was kept if its logit reaches this.
FAR = 1e30  # Beyond any logit, and finite, since a stored infinity counts as damage.

# The entry of a token that has none, where that is not 0.
_ABSENT = {WEIGHT_VERSIONS: -1, TOP_TOKENS: -1, TOP_LOG_PROBS: -FAR, KEPT_FLOOR: -FAR}
_SHARED_BY_SEGMENTS = (
    *("label", "metadata", "index", "group_index", "policy_version"),
    *("finish_reason", "reward", "outcome", "failure", "task"),
)
_NO_INFO = Sample()


def joined_column(name: str, parts: Sequence[NDArray[Any] | int]) -> NDArray[Any]:
    """A number stands for so many tokens without an entry. Narrower entries are filled up.

    One run's turns are all alike, but a resumed run may list other tokens than the last did.
    """
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    lengths = [part if isinstance(part, int) else len(part) for part in parts]
    shape = (sum(lengths), *max(array.shape[1:] for array in arrays))
    column = np.full(shape, _ABSENT.get(name, 0), np.result_type(*arrays))
    for part, start in zip(parts, accumulate(lengths, initial=0), strict=False):
        if isinstance(part, np.ndarray) and len(part):
            column[start:][tuple(map(slice, part.shape))] = part
    return column


@dataclass(frozen=True, kw_only=True)
class EpisodeResult:
    """What rewards and metrics need of an episode, beside its tokens. It is not recorded."""

    reward: float | None = None  # The environment's or the agent's own.
    metadata: Mapping[str, Any] = field(default_factory=dict)  # What it added to the row's.
    environment: bytes | None = field(default=None, repr=False)  # Its state, for reward functions.
    counts: Mapping[str, int] = field(default_factory=dict)
    # What rewards see of several segments: the turns that led to the last one, as sampled.
    conversation: "Record | None" = None
    answer: str | None = None  # An agent's, which graders read in place of the last turn.
    answers_with_label: bool = False  # It has only handed back its row's.
    answer_class: str | None = None  # Of an answer that is an object, which no grader can read.
    fault: Fault = "error"  # The kind of its `failure`, if it has one.


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """Tokens, and named columns with an entry for each token.

    A column of n entries describes the last n tokens. It covers at least the response, and one
    with an entry for every forward step, such as the routes, covers all tokens but the first.
    """

    tokens: NDArray[np.int32]  # The prompt, and then the response.
    prompt_length: int
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    info: Sample = _NO_INFO  # The texts, numbers and reward. Its fields for tokens are empty.
    later: tuple["Record", ...] = ()  # The further segments, where a conversation has forked.
    episode: EpisodeResult | None = None  # Until it is scored.
    # Those that the tokens show. An episode's `info` has its row's, which an agent may not send.
    images: Images = ()

    @classmethod
    def of(cls, sample: Sample) -> "Record":
        columns: dict[str, NDArray[Any]] = {}
        if sample.loss_mask is not None:
            columns[LOSS_MASK] = np.fromiter(map(int, sample.loss_mask), np.int8)
        if sample.rollout_log_probs is not None:
            columns[ROLLOUT_LOG_PROBS] = np.fromiter(map(float, sample.rollout_log_probs), float)
        if sample.weight_versions is not None:
            columns[WEIGHT_VERSIONS] = np.fromiter(map(int, sample.weight_versions), np.int32)
        if sample.routes:
            columns[ROUTES] = sample.routes.array()
        tokens = map(int, chain(sample.prompt_tokens, sample.response_tokens))
        moved: dict[str, Any] = dict.fromkeys(columns)
        info = replace(sample, prompt_tokens=(), response_tokens=(), images=(), **moved)
        ids, images = np.fromiter(tokens, np.int32), tuple(sample.images)
        return cls(ids, len(sample.prompt_tokens), columns, info, images=images)

    @classmethod
    def of_turn(
        cls,
        given: Sequence[int],
        sampled: Sequence[int],
        log_probs: Sequence[float],
        **more: NDArray[Any],
    ) -> "Record":
        """Returns what a generator makes of a request."""
        # numpy takes bytes twice as fast as it takes Python's numbers.
        tokens = bytearray(struct.pack(f"{len(given) + len(sampled)}i", *given, *sampled))
        values = bytearray(struct.pack(f"{len(log_probs)}d", *log_probs))
        columns = {ROLLOUT_LOG_PROBS: np.frombuffer(values, np.float64), **more}
        return cls(np.frombuffer(tokens, np.int32), len(given), columns)

    @classmethod
    def of_segments(cls, segments: Sequence["Record"]) -> "Record":
        return replace(segments[0], later=tuple(segments[1:]))

    @property
    def prompt(self) -> NDArray[np.int32]:
        return self.tokens[: self.prompt_length]

    @property
    def response(self) -> NDArray[np.int32]:
        return self.tokens[self.prompt_length :]

    @property
    def sampled_length(self) -> int:
        """An episode's response also holds its observations, which do not count."""
        if self.info.messages is None:
            return len(self.response)
        return sum(int(one.trained_mask().sum()) for one in (self, *self.later))

    def response_column(self, name: str) -> NDArray[Any]:
        column = self.columns[name]
        return column[len(column) - len(self.response) :]

    def trained_mask(self) -> NDArray[np.bool_]:
        """Returns whether each token of the response is trained on."""
        if LOSS_MASK not in self.columns:
            return np.ones(len(self.response), np.bool_)
        return self.columns[LOSS_MASK] != 0

    def with_columns(self, /, **columns: ArrayLike) -> "Record":
        """A single number stands for every token of the response, in every segment."""
        added, length = {}, len(self.response)
        for name, values in columns.items():
            column = added[name] = (
                np.asarray(values) if np.ndim(values) else np.full(length, values)
            )
            if len(column) not in (length, len(self.tokens) - 1):
                raise InputError(
                    f"the column {name!r} has {len(column)} entries, but the response has {length} "
                    "tokens"
                )
        numbers = {name: value for name, value in columns.items() if not np.ndim(value)}
        later = tuple(segment.with_columns(**numbers) for segment in self.later)
        return replace(self, columns={**self.columns, **added}, later=later)

    def with_info(self, **changes: Any) -> "Record":
        return replace(self, info=replace(self.info, **changes))

    def followed_by(self, turn: "Record") -> "Record":
        """Appends a turn. Its prompt is given tokens, at which a column of responses is filled."""
        columns = {}
        for name, values in turn.columns.items():
            earlier = self.columns.get(name, len(self.response))
            columns[name] = joined_column(name, [earlier, len(turn.tokens) - len(values), values])
        tokens = np.concatenate([self.tokens, turn.tokens])
        return replace(self, tokens=tokens, columns=columns, images=self.images + turn.images)

    def cut_to(self, length: int) -> "Record":
        """Returns the first so many tokens, which include the prompt."""
        dropped = len(self.tokens) - length
        columns = {name: values[: len(values) - dropped] for name, values in self.columns.items()}
        images = images_within(self.tokens[:length], self.images)
        return replace(self, tokens=self.tokens[:length], columns=columns, images=images)

    def segments(self) -> list["Record"]:
        """Returns a record for each, with the label, reward and outcome of the whole."""
        return [replace(self, later=()), *map(self.as_segment, self.later)]

    def as_segment(self, other: "Record") -> "Record":
        return other.with_info(**{name: getattr(self.info, name) for name in _SHARED_BY_SEGMENTS})

    def bare_segments(self) -> list["Record"]:
        """Returns only tokens, columns and images, which is all that training needs."""
        parts = (self, *self.later)
        return [Record(s.tokens, s.prompt_length, s.columns, images=s.images) for s in parts]

    def with_each_image(self, change: Callable[[Image], Image]) -> "Record":
        later = tuple(segment.with_each_image(change) for segment in self.later)
        return replace(self, images=tuple(map(change, self.images)), later=later)

    @property
    def all_images(self) -> Images:
        """Each image of the row and of any segment, once."""
        shown = (image for one in (self, *self.later) for image in one.images)
        return tuple({image.digest: image for image in (*self.info.images, *shown)}.values())

    def sample(self) -> Sample:
        """Returns the first segment in the public form."""
        names = self.columns.keys() & {LOSS_MASK, ROLLOUT_LOG_PROBS, WEIGHT_VERSIONS}
        columns: dict[str, Any] = {name: tuple(self.columns[name].tolist()) for name in names}
        return replace(
            self.info,
            prompt_tokens=tuple(self.prompt.tolist()),
            response_tokens=tuple(self.response.tolist()),
            routes=Routes.of(self.columns[ROUTES]) if ROUTES in self.columns else None,
            images=self.images,
            **columns,
        )

    def samples(self) -> list[Sample]:
        return [segment.sample() for segment in self.segments()]
