"""Finds the sampled turn that a list of messages goes on from."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from megatron_rl.models.chat import Options
from megatron_rl.rows.messages import Message, reasoning_of, tool_calls_of

_THINKING = re.compile(r"\A.*?</think>", re.DOTALL)


@dataclass(eq=False)
class Segment:
    """One unbroken sequence of tokens. `messages` are as the model saw them."""

    key: int
    seed: int
    prompt_length: int
    tokens: list[int] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    # These two cover what follows the prompt.
    loss_mask: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


class TurnEnd(NamedTuple):
    """The lengths of a segment just after one of its sampled turns."""

    segment: Segment
    tokens: int
    messages: int


class History:
    """Messages count as the same if they differ only as SDKs make them: in dropped thinking, in
    spaces at their ends, in how arguments are serialised, and in ids.
    """

    def __init__(self) -> None:
        self._ends: dict[bytes, TurnEnd] = {}

    def find(self, messages: Sequence[Message], options: Options) -> tuple[TurnEnd | None, bytes]:
        """Returns the latest sampled turn among the messages, and a digest of them all."""
        digest, found = _digest(b"", options), None
        for message in messages:
            digest = _after(digest, message)
            if (end := self._ends.get(digest)) is None:
                continue
            sampled = reasoning_of(end.segment.messages[end.messages - 1])
            if reasoning_of(message).strip() in ("", sampled.strip()):
                found = end
            else:  # Its thinking was rewritten, which is an edit like any other.
                digest = _digest(digest, reasoning_of(message))
        return found, digest

    def add(self, digest: bytes, segment: Segment) -> None:
        """Notes the segment's last turn as the reply to the messages of that digest."""
        end = TurnEnd(segment, len(segment.tokens), len(segment.messages))
        self._ends[_after(digest, segment.messages[-1])] = end


def _after(digest: bytes, message: Message) -> bytes:
    content, calls = message["content"], [call["function"] for call in tool_calls_of(message)]
    if message["role"] == "assistant":
        content = _THINKING.sub("", content).strip()
    return _digest(digest, [message["role"], content, calls])


def _digest(earlier: bytes, value: object) -> bytes:
    return xxhash.xxh3_128_digest(earlier + json.dumps(value, sort_keys=True, default=str).encode())
