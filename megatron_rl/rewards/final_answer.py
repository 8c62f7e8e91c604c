"""Finds a response's final answer, for every grader."""

import re
from dataclasses import dataclass
from typing import Literal

# How models open and close their thinking. The last pair is gpt-oss's.
THINKING = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
TAGS = (*THINKING, *THINKING.values(), "<answer>", "</answer>")

_CLOSING = re.compile("|".join(map(re.escape, THINKING.values())))
# Markdown's headings, such as "#### 1. Add them", are no markers.
_START = re.compile(
    r"(?P<tag><answer>)|(?P<box>\\(?:boxed|fbox)\s*\{)"
    r"|####(?![ \t*]*\d+[.):]\** +\S)(?=[ \t*$\\\u2212\u2013.-]*\d)"
)
# Without a number it may be a heading too, so it counts only where nothing else does.
_LAST_LINE_MARKER = re.compile(r"^[ \t]*####(?!#)(?![ \t*]*\d)([^\n]*\S)\s*\Z", re.MULTILINE)


@dataclass(frozen=True)
class Answer:
    text: str
    form: Literal["tag", "box", "marker", "prose"]


def final_answer(response: str) -> Answer | None:
    """Looks after the thinking, for the last `<answer>`, box or `####`, and else takes it all.

    Thinking or a box that never closes has no answer.
    """
    text = after_thinking(response)
    if any(opening in text for opening in THINKING):
        return None
    *_, start = None, *_START.finditer(text)
    if start is None:
        line = _LAST_LINE_MARKER.search(text)
        return Answer(line[1].strip(), "marker") if line else Answer(text.strip(), "prose")
    rest = text[start.end() :].partition("</answer>")[0]
    if start["box"]:
        inside = _up_to_closing_brace(rest)
        return None if inside is None else Answer(inside.strip(), "box")
    if start["tag"]:
        return Answer(rest.strip(), "tag")
    return Answer(rest.partition("\n")[0].strip(), "marker")


def after_thinking(response: str) -> str:
    return _CLOSING.split(response)[-1]


def _up_to_closing_brace(text: str) -> str | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return text[: brace.start()]
    return None
