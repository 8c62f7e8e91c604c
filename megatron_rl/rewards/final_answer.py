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
    r"|(?P<marker>####(?!#)(?![ \t]*\d+[.)] +\w)(?=[ \t*$\\\u2212\u2013.-]*\d|[^\n]*\S\s*\Z))"
)


@dataclass(frozen=True)
class Answer:
    text: str
    form: Literal["tag", "box", "marker", "prose"]


def final_answer(response: str) -> Answer | None:
    """Looks after the thinking, for the last `<answer>`, box or `####`, and else takes it all.

    Thinking or a box that never closes has no answer.
    """
    text = _CLOSING.split(response)[-1]
    if any(opening in text for opening in THINKING):
        return None
    *_, start = None, *_START.finditer(text)
    if start is None:
        return Answer(text.strip(), "prose")
    rest = text[start.end() :].partition("</answer>")[0]
    if start["box"]:
        inside = _up_to_closing_brace(rest)
        return None if inside is None else Answer(inside.strip(), "box")
    if start["tag"]:
        return Answer(rest.strip(), "tag")
    return Answer(rest.partition("\n")[0].strip(), "marker")


def _up_to_closing_brace(text: str) -> str | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return text[: brace.start()]
    return None
