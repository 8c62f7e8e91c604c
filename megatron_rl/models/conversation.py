"""Renders a demonstration with the model's template, and finds where the assistant speaks.

A trained turn follows the prompt that the template writes for the messages before it, and has the
form that the template gives a conversation's last turn. Turns share a segment for as long as each
prompt begins with the text so far.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from megatron_rl.errors import InputError
from megatron_rl.models.chat import MARK, ChatTemplate, Options, PromptEnding, shared_opening
from megatron_rl.rows.messages import (
    THINKING_TAGS,
    Message,
    is_trained,
    reasoning_of,
    tool_calls_of,
)
from megatron_rl.util.text import excerpt

FEW_TURNS = 8  # Up to here, rendering each turn's whole history costs little.

_CLOSINGS = THINKING_TAGS | {"<think>": "</think>\n\n"}  # With the spacing that models write.
_THINKING_TAG = re.compile("|".join(map(re.escape, [*THINKING_TAGS, *THINKING_TAGS.values()])))
_LAST_TAG = re.compile(rf"(<[^<>\s]+>|{_THINKING_TAG.pattern})\Z")
_LONGEST_TAG = 64
_ANSWER = MARK[::-1]  # Stands in for a turn's text.


class AssistantTurn(NamedTuple):
    """`context` is all that stands before the turn's text, or in a segment, since the last turn."""

    context: str
    text: str


@dataclass(frozen=True)
class ConversationRenderer:
    chat: ChatTemplate
    options: Options
    endings: Collection[str]  # The texts of the tokens that end a response.
    eos: str

    def render(self, messages: Sequence[Message]) -> list[list[AssistantTurn]]:
        """Returns the segments, each as its trained turns."""
        places = trained_turns(messages)
        self.chat.check_shows(messages[: places[-1] + 1], self.options)
        segments: list[list[AssistantTurn]] = []
        text = ""
        for first, *rest in self._stretches(messages, places):
            if segments and first.context.startswith(text):
                segments[-1] += [AssistantTurn(first.context[len(text) :], first.text), *rest]
            else:
                segments.append([first, *rest])
            text = text_of([first, *rest])
        return segments

    def _stretches(
        self, messages: Sequence[Message], places: list[int]
    ) -> Iterator[list[AssistantTurn]]:
        """Rendering every turn's history would cost the square of their number. So a turn is
        rendered among its neighbours, and a stretch of such turns is checked once, at its end.
        """
        stretches: list[list[tuple[int, AssistantTurn]]] = []
        for number, place in enumerate(places):
            is_tried = number > 0 and len(places) > FEW_TURNS
            if is_tried and (turn := self._appended(messages, places, number)):
                stretches[-1].append((place, turn))
            else:
                stretches.append([(place, self._turn(messages[: place + 1]))])
        for stretch in stretches:
            turns, (last, _) = [turn for _, turn in stretch], stretch[-1]
            if len(turns) == 1 or text_of(turns) == "".join(self._turn(messages[: last + 1])):
                yield turns
            else:
                yield from ([self._turn(messages[: place + 1])] for place, _ in stretch)

    def _appended(
        self, messages: Sequence[Message], places: list[int], number: int
    ) -> AssistantTurn | None:
        """Returns what a turn adds to the one before it, if the template seems only to append."""
        opening, start = messages[: places[0]], places[max(number - 2, 0)]
        with suppress(InputError):  # Only a refusal of the whole history counts.
            before, turn = (
                self._turn([*opening, *messages[start : place + 1]])
                for place in places[number - 1 : number + 1]
            )
            if turn.context.startswith(text := "".join(before)):
                return AssistantTurn(turn.context[len(text) :], turn.text)
        return None

    def _turn(self, messages: Sequence[Message]) -> AssistantTurn:
        """Returns the last message, after its whole prompt."""
        *history, turn = messages
        prompt = self.chat.render(history, self.options, "new turn")
        text, opened = self._written(history, turn, prompt), _open_tag(prompt)
        if _left_out(turn, text):
            text = self._with_thinking(history, turn, prompt, text)
        elif opened in THINKING_TAGS and not _closes(THINKING_TAGS[opened], turn, text):
            text = _CLOSINGS[opened] + text
        text = self._ended(text, history, turn)
        if missing := _left_out(turn, opened + text):
            raise InputError(
                f"the chat template leaves out {excerpt(repr(missing), 60)} of an assistant's "
                "turn; remove that, move it into the turn's content, or see --chat-template"
            )
        return AssistantTurn(prompt, text)

    def _written(self, history: Sequence[Message], turn: Message, prompt: str) -> str:
        """Returns what follows the prompt, where this is the last turn. A template may then write
        the history otherwise, or open the turn otherwise than its prompt does.
        """
        if (whole := self.chat.render([*history, turn], self.options)).startswith(prompt):
            return whole[len(prompt) :]
        marked = [*history[:-1], history[-1] | {"content": MARK}]
        opening, text = self._after_mark(marked, "new turn"), self._after_mark([*marked, turn])
        shared = shared_opening(opening, text)
        unused = opening[len(shared) :]
        if unused.strip():
            _check_may_think(turn, prompt)
        if _THINKING_TAG.sub("", unused).strip():
            plain = {"role": "assistant", "content": _ANSWER}
            shared = self._after_mark([*marked, plain]).partition(_ANSWER)[0]
        if not text.startswith(shared):
            raise InputError(
                f"the chat template asks for a turn with {excerpt(repr(unused), 60)}, and then "
                "writes the turn without that; see --chat-template"
            )
        return text[len(shared) :]

    def _with_thinking(
        self, history: Sequence[Message], turn: Message, prompt: str, text: str
    ) -> str:
        """DeepSeek's templates drop even the last turn's thinking, which the model did write."""
        _check_may_think(turn, prompt)
        opened = _open_tag(prompt)
        closing = _CLOSINGS.get(opened, _CLOSINGS["<think>"])

        def answer(written: str) -> str:
            return written.lstrip().removeprefix(closing.strip()).lstrip()

        if not (reasoning := reasoning_of(turn).strip()):  # It is in the content.
            outline = answer(self._written(history, turn | {"content": _ANSWER}, prompt))
            content = turn["content"].lstrip().removeprefix(opened).lstrip()
            return outline.replace(_ANSWER, content) if outline.startswith(_ANSWER) else text
        if opened in _CLOSINGS:
            return f"{reasoning}\n{closing}{answer(text)}"
        has_tags = "</think>" in self.chat.source(self.options)
        return f"<think>\n{reasoning}\n{closing}{answer(text)}" if has_tags else text

    def _ended(self, text: str, history: Sequence[Message], turn: Message) -> str:
        """Returns the text up to the token with which the model stops."""
        quoted = len(self._endings_in(f"{turn['content']} {reasoning_of(turn)} {_calls_of(turn)}"))
        if found := self._endings_in(text)[quoted:]:
            return text[: found[0].end()]
        return text.rstrip() + (self._next_header(history, turn) or self.eos)

    def _next_header(self, history: Sequence[Message], turn: Message) -> str | None:
        """GLM's turns end in the next one's header, which is among its EOS tokens."""
        reply: Message = {"role": "user", "content": "."}
        marked: Message = {"role": "assistant", "content": MARK}
        asked = [*(message for message in history[:1] if message["role"] == "system"), reply]
        if calls := tool_calls_of(turn):
            calls[0]["function"]["arguments"] = {"k": MARK}
            marked |= {"content": "", "tool_calls": calls[:1]}
            reply = reply | {"role": "tool"}
        closing = self._after_mark([*asked, marked]).rstrip()
        with suppress(InputError):  # A template without results has no header for them.
            following = self._after_mark([*asked, marked, reply]).removeprefix(closing)
            for ending in self._endings_in(following)[:1]:
                return None if following[: ending.start()].strip() else following[: ending.end()]
        return None

    def _after_mark(self, messages: Sequence[Message], ending: PromptEnding = "closed") -> str:
        _, mark, text = self.chat.render(messages, self.options, ending).rpartition(MARK)
        if not mark:
            raise InputError("the chat template leaves out the message before an assistant's turn")
        return text

    def _endings_in(self, text: str) -> list[re.Match[str]]:
        pattern = "|".join(map(re.escape, self.endings))
        return list(re.finditer(pattern, text)) if pattern else []


def text_of(turns: Sequence[AssistantTurn]) -> str:
    return "".join(part for turn in turns for part in turn)


def trained_turns(messages: Sequence[Message]) -> list[int]:
    trained = [place for place, message in enumerate(messages) if is_trained(message)]
    if not trained:
        raise InputError("every assistant's turn is marked as not trained on; remove this row")
    for message in (messages[place] for place in trained):
        if not (message["content"].strip() or reasoning_of(message) or tool_calls_of(message)):
            raise InputError("an assistant's turn is empty")
    return trained


def _open_tag(prompt: str) -> str:
    """Returns the tag that a prompt ends in, or else nothing."""
    found = _LAST_TAG.search(prompt.rstrip()[-_LONGEST_TAG:])
    return found[0] if found else ""


def _check_may_think(turn: Message, prompt: str) -> None:
    inline, closing, _ = turn["content"].partition("</think>")
    thinks = reasoning_of(turn).strip() or (closing and _THINKING_TAG.sub("", inline).strip())
    if thinks and _open_tag(prompt) in THINKING_TAGS.values():
        raise InputError(
            "this turn thinks, and the chat template closes the thinking before it; turn the "
            "template's thinking on, with --apply-chat-template-kwargs"
        )


def _closes(tag: str, turn: Message, text: str) -> bool:
    """A tag in a call's arguments closes nothing."""
    return text.count(tag) > str(_calls_of(turn)).count(tag)


def _calls_of(turn: Message) -> list[Message]:
    return [call["function"] for call in tool_calls_of(turn)]


def _left_out(turn: Message, text: str) -> str | None:
    """Templates may respace the thinking tags, so the text around those is looked for by part."""
    rest = text
    for part in map(str.strip, (reasoning_of(turn), *_THINKING_TAG.split(turn["content"]))):
        if part not in rest:
            return part
        rest = rest[rest.index(part) + len(part) :]
    return next((call["name"] for call in _calls_of(turn) if call["name"] not in text), None)
