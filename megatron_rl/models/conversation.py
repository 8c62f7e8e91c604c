"""Renders a demonstration with the model's template, and finds where the assistant speaks.

The text is the template's own. Templates drop the reasoning of earlier turns, though, so one
rendering of the whole conversation would lose much of what there is to learn. Each turn is
therefore rendered apart, and joined to the next by what the template writes between them.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class _Written:
    """A turn as the template writes it, up to where it ends like its outline."""

    text: str
    skipped: int = 0  # The characters after the outline's mark that `text` already covers.
    unused_opening: str = ""  # The end of the generation prompt, where this turn goes without it.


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
        outline = [outline_of(m) if m["role"] == "assistant" else m for m in messages]
        turns = [place for place, m in enumerate(messages) if m["role"] == "assistant"]
        between = [self._before_turn(outline[:place], n) for n, place in enumerate(turns)]

        text, spans, context = "", [], between[0]
        for number, place in enumerate(turns, 1):
            written = self._written(messages[place], outline[place + 1 :], context)
            text += context.removesuffix(written.unused_opening)
            start, text = len(text), text + written.text
            closing = self._after_mark([_ASK, outline[place]])[written.skipped :]
            if place == turns[-1]:
                text += self._final_closing(outline[place], closing, written.skipped)
                spans.append((start, len(text)))
                break
            context = between[number][written.skipped :]
            if is_trained(messages[place]):
                spans.append((start, len(text) + self._closing_length(closing, context)))
        return text, spans

    def _before_turn(self, earlier: Sequence[Message], earlier_turns: int) -> str:
        """Returns the generation prompt, from the previous turn's mark on."""
        parts = self.chat.render(earlier, self.options, "new turn").split(MARK)
        if len(parts) != earlier_turns + 1:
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
