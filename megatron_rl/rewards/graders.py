"""The built-in graders, which compare a response with its row's label."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.samples import Sample
from megatron_rl.text import excerpt

# A dash after a word or a bracket is a subtraction or a hyphen, not a sign.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?(?:\\?\$)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)
# Not a Markdown heading, such as "#### 1. Add them".
_ANSWER_MARK = re.compile(r"####(?![ \t]*\d+[.)] +\w)(?=[ \t*$\\\u2212.-]*\d)|\\boxed\{")
_EXPONENT = re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_LATEX_SEPARATOR = re.compile(r"\{,\}|,\\!|(?<=\d)\\,(?=\d{3})")


@dataclass(frozen=True)
class Grader:
    """Gives 1 where the response and the label read as the same answer, and otherwise 0."""

    name: str
    read: Callable[[str], object]
    read_text_label: Callable[[str], object] | None = None  # Where it is stricter than `read`.

    def read_label(self, label: Any) -> object:
        answer = None
        if isinstance(label, float) and label.is_integer():
            label = int(label)
        if isinstance(label, str):
            if _SPREADSHEET_ERROR.fullmatch(label):
                raise InputError(f"the label {label} is a spreadsheet's error, and no answer")
            answer = (self.read_text_label or self.read)(label)
        elif isinstance(label, int | float) and not isinstance(label, bool):
            answer = self.read(f"{Decimal(str(label)):f}")
        if answer is None:
            raise InputError(
                f"--rm-type {self.name} finds no answer in the label {excerpt(repr(label), 60)}"
            )
        return answer

    def __call__(self, sample: Sample) -> float:
        return float(self.read(sample.response) == self.read_label(sample.label))


def final_number(text: str) -> Decimal | None:
    """The number after the last `####` or `\\boxed{`, or else the last number."""
    text = _LATEX_SEPARATOR.sub(",", text)
    marks = list(_ANSWER_MARK.finditer(text))
    if marks and marks[-1][0] != "####":
        answer = _braced(text[marks[-1].end() :]).rpartition("=")[2]
        number = None if _is_more_than_a_number(answer) else _NUMBER.search(answer)
    elif marks:
        number = _NUMBER.search(text, marks[-1].end())
    else:
        number = next(reversed(list(_NUMBER.finditer(text))), None)
    if number is None:
        return None
    return Decimal(("-" if number["sign"] else "") + number["digits"].replace(",", ""))


def _number_label(label: str) -> Decimal | None:
    if (tail := label.rpartition("#### ")[2]).isdecimal():
        return Decimal(tail)  # Nearly every label, and quick.
    if _EXPONENT.fullmatch(label):
        return Decimal(label)
    if _is_more_than_a_number(label):
        raise InputError(
            f"the label {excerpt(repr(label), 60)} is ambiguous as a number; write "
            "decimals with a point, or use --rm-type math"
        )
    return final_number(label)


def _braced(text: str) -> str:
    """Up to the brace that closes the one before `text`."""
    depth = 1
    for place, character in enumerate(text):
        depth += (character == "{") - (character == "}")
        if not depth:
            return text[:place]
    return text


def _is_more_than_a_number(label: str) -> bool:
    """Such as 1/2, 1,5 or a root, of which the last number would be a wrong answer."""
    answer = label.rpartition("####")[2].strip()
    answer = _LATEX_SEPARATOR.sub(",", answer)
    if "\\boxed{" in answer:
        answer = _braced(answer.rpartition("\\boxed{")[2])
    return len(_NUMBER.findall(answer)) > 1 or bool(re.search(r"\\(?!text|math)[a-z]|\^", answer))


def _stripped(text: str) -> str | None:
    return text.strip() or None


GRADERS = {
    "gsm8k": Grader("gsm8k", final_number, _number_label),
    "exact": Grader("exact", _stripped),
}
