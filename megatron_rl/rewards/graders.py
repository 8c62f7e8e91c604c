"""The built-in graders, which compare a response with its row's label."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rewards.final_answer import final_answer
from megatron_rl.rewards.numbers import QUANTITY, is_more_than_a_number, plain, read_number
from megatron_rl.util.text import excerpt

_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
# Accountants' ways to write a negative number, and a dash that is no minus.
_UNCLEAR_SIGN = re.compile(r"\(\W*[\d.,]+\W*\)|\W*[\d.,]+ ?[-\u2212]|[\u2010-\u2012\u2014].*|- .*")


@dataclass(frozen=True)
class Grader:
    """Gives 1 where the response and the label read as the same answer, and otherwise 0."""

    name: str
    read: Callable[[str], object]
    read_text_label: Callable[[str], object] | None = None  # Where it is stricter than `read`.

    def read_label(self, label: Any) -> object:
        answer, text = None, label_text(label)
        if text is not None:
            answer = (self.read_text_label or self.read)(text)
        if answer is None:
            raise InputError(
                f"--rm-type {self.name} finds no answer in the label {excerpt(repr(label), 60)}"
            )
        return answer

    def __call__(self, response: str, label: Any) -> float:
        return float(self.read(response) == self.read_label(label))


def label_text(label: Any) -> str | None:
    """Returns None for a label that is neither text nor a finite number."""
    if isinstance(label, str):
        if _SPREADSHEET_ERROR.fullmatch(label):
            raise InputError(f"the label {label} is a spreadsheet's error, and no answer")
        return label
    if isinstance(label, bool) or not isinstance(label, int | float | Decimal):
        return None
    number = Decimal(str(int(label) if isinstance(label, float) and label.is_integer() else label))
    return f"{number:f}" if number.is_finite() else None


def _final_number(response: str) -> Fraction | None:
    answer = final_answer(response)
    return read_number(answer) if answer else None


def _number_label(label: str) -> Fraction | int | None:
    if (tail := label.rpartition("#### ")[2]).isdecimal() and len(tail) < 100:
        return int(tail)  # Nearly every label, and quick.
    if (answer := final_answer(label)) is None:
        return None
    text = plain(answer.text)
    quantity = QUANTITY.search(text)
    # GSM8K's questions often ask "how many million", and a CSV's 1/2 may once have been a date.
    has_tail = quantity and (quantity["root"] or (quantity["tail"] and not quantity["exponent"]))
    if has_tail or is_more_than_a_number(text) or _UNCLEAR_SIGN.fullmatch(text):
        raise InputError(
            f"the label {excerpt(repr(label), 60)} is ambiguous as a number; write it in "
            "digits, with a minus and a decimal point, or use --rm-type math"
        )
    return read_number(answer)


def _final_text(response: str) -> str | None:
    answer = final_answer(response)
    return answer.text or None if answer else None


GRADERS = {
    "gsm8k": Grader("gsm8k", _final_number, _number_label),
    "exact": Grader("exact", _final_text),
}
