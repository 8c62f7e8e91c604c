"""One episode's tokens. Tools, environments and agents all get their replies from it.

A turn's context is what the chat template writes for the messages before it. Sampled tokens stand
in for their own text while that is still there, and any other change starts a segment.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from megatron_rl.config import EpisodeConfig
from megatron_rl.engine.sequences import Request, Turn
from megatron_rl.episodes.history import EpisodeSegment, History, SampledTurn, TextDigest, TurnMatch
from megatron_rl.episodes.log import EpisodeLog
from megatron_rl.episodes.parser import CONTEXT_TOKENS, ParsedTurn, TurnParser
from megatron_rl.episodes.renderer import Renderer
from megatron_rl.episodes.request_queue import RequestQueue
from megatron_rl.image_tokens import Images
from megatron_rl.models.chat import Options
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import MOST_CHARACTERS_A_TOKEN, TooLongError
from megatron_rl.record import ROLLOUT_LOG_PROBS, TURNS, Record
from megatron_rl.rows.image_marks import with_only
from megatron_rl.rows.images import Image
from megatron_rl.rows.messages import Message, tool_names
from megatron_rl.rows.template_options import template_options
from megatron_rl.samples import Fault, Sample, SamplingParams, as_messages
from megatron_rl.util.keys import derive_seed
from megatron_rl.util.secrets import masked
from megatron_rl.workers.wire import JobResult


class LimitReached(Exception):
    """The episode has no room for another turn. It is truncated, and has not failed."""


class EpisodeFailure(Exception):
    """The episode cannot go on, and no reward function will see it."""

    def __init__(self, cause: str, fault: Fault = "error") -> None:
        super().__init__(masked(cause))
        self.fault = fault

    @classmethod
    def of(cls, what: str, answer: JobResult) -> "EpisodeFailure":
        return cls(f"{what} failed: {answer.cause}", answer.fault)


class Overrun(EpisodeFailure):
    """An agent did not end when it was told of a limit, so it is truncated without a result."""


@dataclass(frozen=True, kw_only=True)
class EpisodeSetup:
    """What all the episodes of a rollout share."""

    config: EpisodeConfig
    sampling: SamplingParams
    context_limit: float
    codec: Codec
    renderer: Renderer
    parser: TurnParser
    note_once: Callable[[str, str], None]  # Takes a topic, and the note.

    def max_characters(self, tokens: int | None = None) -> float:
        """Returns the characters at each end of a text that can show within a limit of tokens."""
        return min(tokens or self.context_limit, self.context_limit) * MOST_CHARACTERS_A_TOKEN


@dataclass(frozen=True, kw_only=True)
class TurnSettings:
    """What an agent may ask of one turn."""

    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    may_call: bool = True
    must_call: tuple[str, ...] = ()  # One of the tools with these names.


class Reply(NamedTuple):
    number: int  # Of the episode's turn.
    message: Message
    problem: str | None  # Why its tool call cannot be read.
    is_cut: bool
    stop: str | None  # The agent's stop string that ended it.
    context_length: int
    tokens: Sequence[int]
    log_probs: Sequence[float]


class Transcript:
    """`order` is the episode's place among those of its replica."""

    def __init__(
        self, prompt: Sample, setup: EpisodeSetup, queue: RequestQueue, order: int, log: EpisodeLog
    ) -> None:
        self.prompt, self.setup, self.log = prompt, setup, log
        self.row_options = template_options(prompt.metadata)
        # For the user's code. A group shares it, since its rewards are compared with each other.
        self.task_seed = derive_seed(setup.sampling.seed, "task", prompt.group_index) % 2**31
        self.segments: list[EpisodeSegment] = []
        self.latest: EpisodeSegment | None = None
        self.counts: Counter[str] = Counter()
        self.is_truncated = False
        self.limit_reached: str | None = None  # The one that refused the latest request.
        self._queue, self._order = queue, order
        self._given = as_messages(prompt.prompt)
        self.trusted = [message["content"] for message in self._given]
        self._images = {image.digest: image for image in prompt.images}
        self.history = History(list(setup.codec.endings.values()))
        self._one_at_a_time = asyncio.Lock()
        # By a result's place and text.
        self._shortened: dict[tuple[int, TextDigest], str | None] = {}
        self._prompts_seen: Counter[tuple[int | str, ...]] = Counter()
        self._sampled, self._is_closed, self._has_plain_noise = 0, False, False
        self._waited, self._waits_since = 0.0, time.monotonic()

    @property
    def generating_seconds(self) -> float:
        is_waiting = self._one_at_a_time.locked()
        return self._waited + is_waiting * (time.monotonic() - self._waits_since)

    @property
    def has_turns_left(self) -> bool:
        has_tokens = self._sampled < self.setup.sampling.max_new_tokens
        return has_tokens and self.counts["turns"] != self.setup.config.max_turns

    def add_images(self, images: Iterable[Image]) -> None:
        """Takes those whose marks the next messages have. It refuses one that is broken."""
        for image in images:
            if image.digest not in self._images:
                image.pil()
                (self._images[image.digest],) = self.setup.codec.images.placed([image])

    async def reply(
        self, messages: Sequence[Message], options: Options, asked: TurnSettings | None = None
    ) -> Reply:
        """Samples the turn that follows these messages. `options` has the tools, if any."""
        async with self._one_at_a_time:
            self._waits_since = time.monotonic()
            try:
                if self._is_closed:
                    raise LimitReached("the episode is over")
                return await self._reply(messages, options, asked or TurnSettings())
            finally:
                self._waited += time.monotonic() - self._waits_since

    async def close(self) -> None:
        """Waits for any turn that is being sampled, and then gives up the episode's pages."""
        self._is_closed = True
        async with self._one_at_a_time:
            for segment in self.segments:
                self._queue.release(self._order, segment.key)

    async def _reply(
        self, messages: Sequence[Message], options: Options, asked: TurnSettings
    ) -> Reply:
        setup, sampling = self.setup, self.setup.sampling
        if not self.has_turns_left:
            raise self._limit("the episode has used up --max-turns or --rollout-max-response-len")
        messages = [with_only(self._images, message) for message in messages]
        shown = [self._within_limit(*placed) for placed in enumerate(messages)]
        try:
            prompt = setup.renderer.prompt(shown, options, self.trusted, setup.context_limit)
        except TooLongError:
            raise self._context_limit() from None
        match = self.history.find(prompt, shown)
        rest = match.rest if match else prompt
        known = tuple(self._images.values())
        given, images = setup.renderer.encode_with_images(rest, prompt.removesuffix(rest), known)
        opening = setup.parser.opening(asked.must_call, options) if asked.must_call else []
        length = (match.tokens if match else 0) + len(given) + len(opening)
        room = min(self.setup.context_limit - length, sampling.max_new_tokens - self._sampled)
        if room < 1:
            raise self._context_limit()
        self.counts["observations_cut"] = sum(cut is not None for cut in self._shortened.values())

        segment, given, images = self._segment_for(
            match, given, images, options, is_as_given=messages == self._given
        )
        segment.messages += map(_as_context, shown[len(segment.messages) :])
        earlier = segment.record.tokens[-CONTEXT_TOKENS:].tolist()
        context = (earlier + given)[-CONTEXT_TOKENS:]
        segment.opening = segment.opening if earlier else opening
        turn = Turn(
            max_new_tokens=int(min(room, asked.max_tokens or room)),
            stop=(*sampling.stop, *asked.stop),
            keeps_pages=True,
        )
        request = Request(segment.key, (*given, *opening), turn, self.prompt.index, segment.seed)
        request = request._replace(images=images)
        ask = partial(self._queue.generate, self._order)
        sampled = await self.log.generate(request, segment.record, ask)
        tokens, log_probs = sampled.response.tolist(), sampled.columns[ROLLOUT_LOG_PROBS].tolist()

        is_cut = not self.setup.codec.is_stop(tokens, turn.stop)
        # A call that a limit has cut may still look whole, and must not run.
        offered = options.get("tools") or []
        tools = offered if asked.may_call and not is_cut else []
        text = setup.codec.decode_response([*opening, *tokens], special_tokens=True)
        begun = len(setup.codec.decode(opening, special_tokens=True))
        # As in OpenAI's API, the reply lacks its stop string. The tokens still have it.
        ends = [(text.find(one, begun), one) for one in asked.stop if one in text[begun:]]
        end, stop = min(ends, default=(None, None))
        message, problem = self._read(text[:end], context, tools)
        sampled = replace(sampled, images=images)
        segment.add(sampled.with_columns(**{TURNS: np.int32(self.counts["turns"])}))
        is_broken = problem or (is_cut and self._has_call(text, context, offered))
        segment.messages.append(message | {"is_error": True} if is_broken else message)
        self._remember(segment, prompt, text, context, tools)
        self._sampled += len(tokens)
        self.counts["turns"] += 1
        self.latest, self.is_truncated, self.limit_reached = segment, is_cut, None
        return Reply(
            self.counts["turns"], message, problem, is_cut, stop, length, tokens, log_probs
        )

    def _within_limit(self, place: int, message: Message) -> Message:
        limit, text = self.setup.config.max_tool_response_len, message["content"]
        if not limit or message["role"] != "tool" or text in self.trusted:
            return message
        if (key := (place, TextDigest.of(text))) not in self._shortened:
            short = self.setup.renderer.shortened(text, limit)
            self._shortened[key] = None if short == text else short
        return message | {"content": self._shortened[key] or text}

    def _remember(
        self, segment: EpisodeSegment, prompt: str, text: str, context: list[int], tools: list[Any]
    ) -> None:
        parser = self.setup.parser
        turn = SampledTurn(
            segment=segment,
            tokens=len(segment.record.tokens),
            messages=len(segment.messages),
            prompt=TextDigest.of(prompt.rstrip()),
            text=text,
            ending=self.setup.codec.endings.get(int(segment.record.tokens[-1]), ""),
            read=lambda other: parser.parse(other, context, tools).message,
        )
        self.history.add(turn)

    def _segment_for(
        self,
        match: TurnMatch | None,
        given: list[int],
        images: Images,
        options: Options,
        *,
        is_as_given: bool,
    ) -> tuple[EpisodeSegment, list[int], Images]:
        """Returns the segment that these tokens continue, and all that the generator lacks."""
        if match and match.tokens == len(match.turn.segment.record.tokens):
            return match.turn.segment, given, images
        prompt = given
        if match:
            kept = match.turn.segment.record.cut_to(match.tokens)
            prompt, images = kept.tokens.tolist() + given, kept.images + images
        seed = self._seed_for((*prompt, *(image.digest for image in images)), is_as_given)
        segment = EpisodeSegment(self._queue.new_key(), seed, options, Record.of_turn((), (), ()))
        self.segments.append(segment)
        return segment, prompt, images

    def _seed_for(self, prompt: tuple[int | str, ...], is_as_given: bool) -> int:
        """The row's own prompt gets the noise of a single turn. Any other segment gets noise of its
        own, from its tokens and not from its number, which could depend on timing.
        """
        seed = self.setup.sampling.seed
        self._prompts_seen[prompt] += 1
        if is_as_given and not self._has_plain_noise:
            self._has_plain_noise = True
            return seed
        return derive_seed(seed, "segment", self._prompts_seen[prompt], *prompt)

    def _read(self, text: str, context: list[int], tools: list[Any]) -> ParsedTurn:
        message, problem = self.setup.parser.parse(text, context, tools)
        for call in message.get("tool_calls", ()):
            self.counts["tool_calls"] += 1
            self.counts["tool_errors"] += call["function"]["name"] not in tool_names(tools)
            call.setdefault("id", f"call{self.counts['tool_calls']:05}")  # Mistral's are nine long.
        if problem:
            self.counts.update(["tool_calls", "tool_errors"])
        return ParsedTurn(message, problem)

    def _has_call(self, text: str, context: list[int], tools: list[Any]) -> bool:
        message, problem = self.setup.parser.parse(text, context, tools)
        return bool(problem) or "tool_calls" in message

    def _context_limit(self) -> LimitReached:
        limit = self.setup.context_limit
        return self._limit(f"the messages fill all {limit} tokens of --rollout-max-context-len")

    def _limit(self, cause: str) -> LimitReached:
        self.limit_reached = cause
        return LimitReached(cause)


def _as_context(message: Mapping[str, Any]) -> Message:
    """Marks an assistant's turn that this segment did not sample, as a demonstration would."""
    return {**message, "loss": False} if message["role"] == "assistant" else dict(message)
