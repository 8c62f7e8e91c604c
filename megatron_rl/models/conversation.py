"""Renders a demonstration with the model's template, and finds where the assistant speaks.

The text is the template's own. Templates drop the reasoning of earlier turns, though, so one
rendering of the whole conversation would lose much of what there is to learn. Each turn is
therefore rendered apart, and joined to the next by what the template writes between them.

Rendering each turn among all the others would cost the square of their number, so a long
conversation is abridged for it, wherever that is seen to change nothing.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from megatron_rl.errors import InputError
from megatron_rl.models.chat import MARK, ChatTemplate, Ending, Options
from megatron_rl.rows.messages import (
    REASONING_KEYS,
    Message,
    is_trained,
    reasoning_of,
    tool_calls_of,
)
from megatron_rl.util.text import excerpt

Span = tuple[int, int]

_ASK = {"role": "user", "content": "."}
_OPEN_TAG = re.compile(r"(<\w+>)\s*$")
_THINK_TAG = re.compile(r"</?think>")
_RESULT = MARK[::-1]  # Stands in for what a tool returned.
_CUT_TAG = re.compile(r"<[^<>\s]*$")
_RESULT_TAG = "<tool_response>"  # Qwen's templates take a user's message in this for a tool's.
_FEW_TURNS = 8  # Up to here, abridging would cost more than it saves.


@dataclass(frozen=True)
class _Written:
    """A turn as the template writes it, up to where it ends like its outline."""

    text: str
    skipped: int = 0  # The characters after the outline's mark that `text` already covers.
    unused_opening: str = ""  # The end of the generation prompt, where this turn goes without it.


class _Outline:
    """A conversation in exchanges: an assistant's turn in outline, with the replies to it.

    Templates look at a turn's neighbours, and at whether a kind of message comes anywhere before
    or after it. An abridged stretch therefore keeps the first and the last exchange of each kind.
    """

    def __init__(self, messages: Sequence[Message], *, is_abridged: bool) -> None:
        places = [place for place, m in enumerate(messages) if m["role"] == "assistant"]
        self.turns = [messages[place] for place in places]
        self._opening, self._is_abridged = messages[: places[0]], is_abridged
        self._exchanges = [
            [outline_of(messages[place]), *messages[place + 1 : end]]
            for place, end in pairwise([*places, len(messages)])
        ]
        self._by_kind: dict[frozenset[object], list[int]] = {}
        for number, exchange in enumerate(self._exchanges):
            self._by_kind.setdefault(frozenset(map(_kind_of, exchange)), []).append(number)

    def before(self, number: int) -> list[Message]:
        return [*self._opening, *self._stretch(0, number)]

    def after(self, number: int) -> list[Message]:
        return [*self._exchanges[number][1:], *self._stretch(number + 1, len(self.turns))]

    def ends_of_kinds(self, start: int, end: int) -> list[int]:
        """Returns the numbers of the first and the last exchange of each kind in a stretch."""
        found: set[int] = set()
        for numbers in self._by_kind.values():
            if (low := bisect_left(numbers, start)) < (high := bisect_left(numbers, end)):
                found |= {numbers[low], numbers[high - 1]}
        return sorted(found)

    def _stretch(self, start: int, end: int) -> list[Message]:
        numbers = self.ends_of_kinds(start, end) if self._is_abridged else range(start, end)
        return [message for number in numbers for message in self._exchanges[number]]


@dataclass(frozen=True)
class ConversationRenderer:
    chat: ChatTemplate
    options: Options
    endings: Collection[str]  # The texts of the tokens that end a response.
    eos: str
    system: Sequence[Message] = ()  # Goes in front of every trial, as a template may need one.

    def render(self, messages: Sequence[Message]) -> tuple[str, list[Span]]:
        """Returns the text up to the last trained turn's EOS, and the spans to train on."""
        messages = messages[: last_trained_turn(messages) + 1]
        self.chat.check_shows(messages, self.options)
        whole = _Outline(messages, is_abridged=False)
        if len(whole.turns) > _FEW_TURNS:
            with suppress(InputError):  # Only a refusal of the whole conversation counts.
                if self._is_alike(abridged := _Outline(messages, is_abridged=True), whole):
                    return self._joined(abridged)
        return self._joined(whole)

    def _is_alike(self, abridged: _Outline, whole: _Outline) -> bool:
        """A template that numbers the turns, for one, writes them otherwise when abridged."""

        def rendered(outline: _Outline, number: int) -> tuple[str, _Written]:
            written = self._in_front_of(outline.turns[number], outline.after(number))
            return self._before_turn(outline.before(number)), written

        numbers = whole.ends_of_kinds(0, len(whole.turns))
        return all(rendered(abridged, number) == rendered(whole, number) for number in numbers)

    def _joined(self, outline: _Outline) -> tuple[str, list[Span]]:
        between = [self._before_turn(outline.before(n)) for n in range(len(outline.turns))]
        parts, length, spans, context = [], 0, [], between[0]
        for number, turn in enumerate(outline.turns):
            written = self._written(turn, outline.after(number), context)
            parts += [context.removesuffix(written.unused_opening), written.text]
            start = length + len(parts[-2])
            length = start + len(written.text)
            closing = self._after_mark([_ASK, outline_of(turn)])[written.skipped :]
            if number == len(outline.turns) - 1:
                parts.append(self._final_closing(outline_of(turn), closing, written.skipped))
                spans.append((start, length + len(parts[-1])))
                break
            context = between[number + 1][written.skipped :]
            if is_trained(turn):
                spans.append((start, length + self._closing_length(closing, context)))
        return "".join(parts), spans

    def _before_turn(self, earlier: Sequence[Message]) -> str:
        """Returns the generation prompt, from the previous turn's mark on."""
        parts = self.chat.render(earlier, self.options, "new turn").split(MARK)
        if len(parts) != sum(message["role"] == "assistant" for message in earlier) + 1:
            raise InputError("the chat template leaves out or repeats an assistant's turn")
        return parts[-1]

    def _after_mark(self, messages: Sequence[Message], ending: Ending = "closed") -> str:
        return self.chat.render([*self.system, *messages], self.options, ending).partition(MARK)[2]

    def _written(self, turn: Message, later: Sequence[Message], context: str) -> _Written:
        """Prefers the turn's form in the whole conversation, and then its form as the last turn."""
        written = self._in_front_of(turn, later)
        if not is_trained(turn):
            return written
        self._check_ends_before_results(turn, later)
        if later and _left_out(turn, written.text):
            written = self._in_front_of(turn, [])
        if not (missing := _left_out(turn, written.text)):
            return written
        # DeepSeek's templates drop even the last turn's thinking, which the model did write.
        reasoning, content = reasoning_of(turn), turn["content"]
        if tool_calls_of(turn) or (reasoning and "</think>" not in self.chat.source(self.options)):
            raise InputError(
                f"the chat template leaves out {excerpt(repr(missing), 60)} of an assistant's "
                "turn; remove that, move it into the turn's content, or see --chat-template"
            )
        if context.rstrip().endswith("</think>"):
            raise InputError(
                "this turn thinks, and the chat template closes the thinking before it; turn the "
                "template's thinking on, with --apply-chat-template-kwargs"
            )
        if reasoning:
            content = f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"
        if (tag := _OPEN_TAG.search(context)) and content.startswith(tag[1]):
            content = content.removeprefix(tag[1]).lstrip()
        return _Written(content)

    def _check_ends_before_results(self, turn: Message, later: Sequence[Message]) -> None:
        """Gemma 4's template writes the text beside a call after the call's result."""
        if not (later and tool_calls_of(turn)):
            return
        marked = [m if m["role"] == "assistant" else m | {"content": _RESULT} for m in later]
        if _RESULT in self._in_front_of(turn, marked).text:
            raise InputError(
                "the chat template puts a tool's result inside the turn that calls it; remove the "
                "text beside the call, or see --chat-template"
            )

    def _in_front_of(self, turn: Message, later: Sequence[Message]) -> _Written:
        ask = {"role": "user", "content": MARK}
        prompt = self._after_mark([ask], "new turn")
        text = self._after_mark([ask, turn, *later])
        opening = prompt[: _shared_length(prompt, text)]
        opening = opening if opening == prompt else _CUT_TAG.sub("", opening)
        text, rest = text[len(opening) :], self._after_mark([_ASK, outline_of(turn), *later])
        shared = _shared_length(text[::-1], rest[::-1])
        return _Written(text[: len(text) - shared], len(rest) - shared, prompt[len(opening) :])

    def _closing_length(self, closing: str, following: str) -> int:
        """Returns how much of the text that follows a turn the model would have written itself."""
        ending = self._first_ending(following)
        if ending and closing.startswith(following[: ending.start()].rstrip()):
            return ending.end()
        return len(closing.rstrip()) if following.startswith(closing.rstrip()) else 0

    def _final_closing(self, turn: Message, closing: str, skipped: int) -> str:
        if ending := self._first_ending(closing):
            return closing[: ending.end()]
        # GLM's turns end in the next one's header, which is among its EOS tokens.
        reply = _ASK | ({"role": "tool"} if "tool_calls" in turn else {})
        following = self._after_mark([_ASK, turn, reply])[skipped:]
        ending = self._first_ending(following)
        if ending and following[: ending.start()].rstrip() == closing.rstrip():
            return following[: ending.end()]
        return closing.rstrip() + self.eos

    def _first_ending(self, text: str) -> re.Match[str] | None:
        return re.search("|".join(map(re.escape, self.endings)), text) if self.endings else None


def last_trained_turn(messages: Sequence[Message]) -> int:
    trained = [place for place, message in enumerate(messages) if is_trained(message)]
    if not trained:
        raise InputError("every assistant's turn is marked as not trained on; remove this row")
    for message in (messages[place] for place in trained):
        if not (message["content"].strip() or reasoning_of(message) or tool_calls_of(message)):
            raise InputError("an assistant's turn is empty")
    return trained[-1]


def outline_of(turn: Message) -> Message:
    """Returns a turn that ends as this one does, with a mark as the last thing that it says."""
    outline = {key: value for key, value in turn.items() if key not in REASONING_KEYS}
    if not (calls := tool_calls_of(turn)):
        return {key: v for key, v in outline.items() if key != "tool_calls"} | {"content": MARK}
    calls[-1]["function"]["arguments"] = {"k": MARK}
    return outline | {"content": "", "tool_calls": calls}


def _kind_of(message: Message) -> object:
    return message["role"], "tool_calls" in message, message["content"].startswith(_RESULT_TAG)


def _shared_length(a: str, b: str) -> int:
    differing = (place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def _left_out(turn: Message, text: str) -> str | None:
    """Templates may respace the thinking tags, so the text around those is looked for by part."""
    for part in filter(
        None, map(str.strip, (reasoning_of(turn), *_THINK_TAG.split(turn["content"])))
    ):
        _, found, text = text.partition(part)
        if not found:
            return part
    return None
