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
_ANSWER_MARK = re.compile(r"####(?=[ \t]*[-\u2212]?\\?\$?[-\u2212]?\.?\d)|\\boxed\{")
_DECIMAL_COMMA = re.compile(r"\s*-?[\d.]+,(\d{1,2}|\d{4,})\s*")
_LATEX_SEPARATOR = re.compile(r"\{,\}|,\\!")


@dataclass(frozen=True)
class Grader:
    """Gives 1 where the response and the label read as the same answer, and otherwise 0."""

    name: str
    read: Callable[[str], object]

    def read_label(self, label: Any) -> object:
        answer = None
        if isinstance(label, float) and label.is_integer():
            label = int(label)
        if isinstance(label, str):
            if self.read is final_number and _DECIMAL_COMMA.fullmatch(label):
                raise InputError(f"the label {label!r} is ambiguous; write decimals with a point")
            answer = self.read(label)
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
    if (tail := text.rpartition("#### ")[2]).isdecimal():  # Nearly every label, and quick.
        return Decimal(tail)
    text = _LATEX_SEPARATOR.sub(",", text)
    marks = list(_ANSWER_MARK.finditer(text))
    if marks:
        number = _NUMBER.search(text, marks[-1].end())
    else:
        number = next(reversed(list(_NUMBER.finditer(text))), None)
    if number is None:
        return None
    return Decimal(("-" if number["sign"] else "") + number["digits"].replace(",", ""))


def _stripped(text: str) -> str | None:
    return text.strip() or None


GRADERS = {
    "gsm8k": Grader("gsm8k", final_number),
    "exact": Grader("exact", _stripped),
}
