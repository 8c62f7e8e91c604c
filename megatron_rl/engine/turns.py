"""What a sample keeps when a step ends in the middle of it, and how its turn then goes on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from megatron_rl.engine.sequences import Past, Request
from megatron_rl.record import WEIGHT_VERSIONS, Record


@dataclass(eq=False)
class OpenTurn:
    """A turn that has been asked for. `before` is its sequence up to then, if it has had a turn."""

    request: Request
    before: Record | None = None
    sampled: Record | None = None  # In earlier steps.

    def from_scratch(self) -> Request:
        """Returns the request for the rest of the turn, to a generator that lacks the sequence."""
        request, before, sampled = self.request, self.before, self.sampled
        if not (before or sampled):
            return request
        prompt = tuple(before.prompt.tolist()) if before else request.tokens
        if not sampled:
            assert before
            return request._replace(past=Past(prompt, before.response, before.images))
        assert request.turn
        count = len(sampled.response)
        left = request.turn.max_new_tokens - count
        response = np.concatenate([before.response, sampled.tokens]) if before else sampled.response
        turn = replace(request.turn, max_new_tokens=left, sampled_before=count)
        past = Past(prompt, response, (before.images if before else ()) + request.images)
        return request._replace(tokens=(), images=(), turn=turn, past=past)

    def with_more(self, more: Record) -> Record:
        return self.sampled.followed_by(more) if self.sampled else more


@dataclass(frozen=True)
class SampleLog:
    """All that has happened to a sample whose group has not finished."""

    turns: tuple[Record, ...] = ()  # The last may be unfinished.
    is_mid_turn: bool = False
    # The rest is for episodes.
    requests: tuple[int, ...] = ()  # A digest of each turn's request.
    results: Mapping[str, Any] = field(default_factory=dict)  # Of tools, as JSON.
    restarts: int = 0
    ended: Record | None = None  # In place of the above, once the episode is over.

    @property
    def length(self) -> int:
        return sum(len(turn.tokens) for turn in self.turns)

    @property
    def sampled_length(self) -> int:
        if self.ended:
            return self.ended.sampled_length
        return sum(len(turn.response) for turn in self.turns)

    def bare(self) -> "SampleLog":
        """Returns only the tokens, which is all that a rank needs of a sample that is another's."""
        turns = tuple(Record(turn.tokens, turn.prompt_length) for turn in self.turns)
        return SampleLog(turns, self.is_mid_turn)


def first_version(record: Record, otherwise: int) -> int:
    """Returns the version of its first sampled token, if it has one."""
    versions = record.columns.get(WEIGHT_VERSIONS)
    return int(versions[0]) if versions is not None and len(versions) else otherwise
