"""Tells a response's thinking from its reply, and finds the final answer in the reply."""

import re
from dataclasses import dataclass
from typing import Literal

from megatron_rl.rows.messages import THINKING_TAGS

# gpt-oss, Muse and Inkling have no closing tag: they start another message for the reply.
THINKING = THINKING_TAGS | {
    "<|channel|>analysis": "<|channel|>final<|message|>",
    "to=self<|message|>": "to=user<|message|>",
    "<|content_thinking|>": "<|content_text|>",
}
_HEADERS = ("<|start|>assistant", "<|message|>")  # What else stands between such messages.
MARKS = (*THINKING, *THINKING.values(), *_HEADERS)

_CLOSING = re.compile("|".join(map(re.escape, THINKING.values())))
_HEADER = re.compile("|".join(map(re.escape, _HEADERS)))

ANSWER_TAGS = ("<answer>", "</answer>")

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_LISTING = re.compile(r"(?s).{0,9}|(?=.{0,70}\Z).*(?:[,;]|\band\b|\bor\b).*")
# Markdown's headings, such as "#### 1. Add them", are no markers.
_START = re.compile(
    rf"(?P<tag><answer>)|(?P<box>{_BOX.pattern})"
    r"|####(?![ \t*]*\d+[.):]\** +\S)(?=[ \t*$\\\u2212\u2013.-]*\d)"
)
# Without a number it may be a heading too, so it counts only where nothing else does.
_LAST_LINE_MARKER = re.compile(r"^[ \t]*####(?!#)(?![ \t*]*\d)([^\n]*\S)\s*\Z", re.MULTILINE)
# Models also start their working with "Answer:", so it counts only for the last line.
_ANSWER_LINE = re.compile(
    r"^[ #*]*+(?:final )?answer\**+(?::\**+|[ ]*+$)\s*+(\S[^\n]*+)\s*+\Z",
    re.MULTILINE | re.IGNORECASE,
)


def after_thinking(response: str) -> str | None:
    """Returns what follows all of the thinking, or None if some of it never closes."""
    text = _CLOSING.split(response)[-1]
    return None if any(opening in text for opening in THINKING) else text


def split_thinking(turn: str) -> tuple[str | None, str | None]:
    """Returns the thinking, if the turn starts with any, and the reply, if one has begun.

    A later mark is part of the reply, so that a policy cannot hide its words from a judge.
    """
    text = turn.lstrip()
    for opening, closing in THINKING.items():
        if text.startswith(closing):
            return None, text.removeprefix(closing)
        if text.startswith(opening):
            thinking, is_closed, reply = text.removeprefix(opening).partition(closing)
            return _HEADER.sub("", thinking), reply if is_closed else None
    return None, turn


def in_think_tags(turn: str) -> str:
    """Rewrites any model's thinking as `<think>…</think>`."""
    if turn.lstrip().startswith(("<think>", "</think>")):
        return turn
    thinking, reply = split_thinking(turn)
    if thinking is None:
        return reply or ""
    return f"<think>{thinking}" if reply is None else f"<think>{thinking}</think>{reply}"


@dataclass(frozen=True)
class FinalAnswer:
    text: str
    form: Literal["tag", "box", "marker", "line", "prose"]


def final_answer(response: str) -> FinalAnswer | None:
    """Looks after the thinking, for the last `<answer>`, box or `####`, and else takes it all.

    Thinking or a box that never closes has no answer.
    """
    if (text := after_thinking(response)) is None:
        return None
    *_, start = None, *_START.finditer(text)
    if start is None:
        return _unmarked(text)
    rest = text[start.end() :].partition("</answer>")[0]
    if start["box"]:
        inside = _up_to_closing_brace(rest)
        return None if inside is None else FinalAnswer(inside.strip(), "box")
    if start["tag"]:
        return FinalAnswer(rest.strip(), "tag")
    return FinalAnswer(rest.partition("\n")[0].strip(), "marker")


def boxes_at_end(response: str) -> FinalAnswer:
    """Joins the last box and those that are listed with it, as in "[1] and [2]"."""
    text, members = after_thinking(response) or "", list[str]()
    for piece in reversed(_BOX.split(text)[1:]):
        inside = _up_to_closing_brace(piece)
        if inside is None or (members and not _LISTING.fullmatch(piece, len(inside) + 1)):
            break
        members.insert(0, inside.strip())
    return FinalAnswer(", ".join(dict.fromkeys(members)), "box")


def _unmarked(text: str) -> FinalAnswer:
    if line := _LAST_LINE_MARKER.search(text):
        return FinalAnswer(line[1].strip(), "marker")
    if line := _ANSWER_LINE.search(text):
        return FinalAnswer(line[1].strip().removeprefix("**").removesuffix("**"), "line")
    return FinalAnswer(text.strip(), "prose")


def _up_to_closing_brace(text: str) -> str | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return text[: brace.start()]
    return None
