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
_LATEX_SEPARATOR = re.compile(r"\{,\}|,\\!")


@dataclass(frozen=True)
class Grader:
    """Gives 1 where the response and the label read as the same answer, and otherwise 0."""

    name: str
    read: Callable[[str], object]

    def read_label(self, label: Any) -> object:
        if (
            type(label) is str
            and self.read is final_number
            and (tail := label.rpartition("#### ")[2]).isdecimal()
        ):
            return Decimal(tail)  # Nearly every label, and quick.
        answer = None
        if isinstance(label, float) and label.is_integer():
            label = int(label)
        if isinstance(label, str):
            if self.read is final_number and _is_more_than_a_number(label):
                raise InputError(
                    f"the label {excerpt(repr(label), 60)} is ambiguous as a number; write "
                    "decimals with a point, or use --rm-type math"
                )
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
    text = _LATEX_SEPARATOR.sub(",", text)
    marks = list(_ANSWER_MARK.finditer(text))
    if marks:
        number = _NUMBER.search(text, marks[-1].end())
    else:
        number = next(reversed(list(_NUMBER.finditer(text))), None)
    if number is None:
        return None
    return Decimal(("-" if number["sign"] else "") + number["digits"].replace(",", ""))


def _is_more_than_a_number(label: str) -> bool:
    """Such as 1/2, 1,5 or a root, of which the last number would be a wrong answer."""
    answer = label.rpartition("####")[2].strip()
    answer = _LATEX_SEPARATOR.sub(",", answer)
    if "\\boxed{" in answer:
        answer = answer.rpartition("\\boxed{")[2].partition("}")[0]
    return len(_NUMBER.findall(answer)) > 1 or bool(re.search(r"\\(?!text)[a-z]|\^", answer))


def _stripped(text: str) -> str | None:
    return text.strip() or None


GRADERS = {
    "gsm8k": Grader("gsm8k", final_number),
    "exact": Grader("exact", _stripped),
}
