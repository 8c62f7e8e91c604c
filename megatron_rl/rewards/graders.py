"""`--rm-type gsm8k` and `exact`, which compare a response with its row's label.

A number is read whole, so that 3/4 or 3 million is never taken for 3.
"""

import re
import unicodedata
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rewards.final_answer import FinalAnswer, final_answer
from megatron_rl.util.text import excerpt

_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
# Accountants' ways to write a negative number, and a dash that is no minus.
_UNCLEAR_SIGN = re.compile(r"\(\W*[\d.,]+\W*\)|\W*[\d.,]+ ?[-\u2212]|[\u2010-\u2012\u2014].*|- .*")

_SCALES = {"k": 3, "thousand": 3, "million": 6, "billion": 9, "bn": 9, "trillion": 12}
_SCALES |= {"K": 3, "M": 6, "B": 9}
_DIGITS = r"(?:\d{1,3}(?:[, \u00a0\u2009\u202f]\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_DASH = r"[-\u2212\u2013\uff0d]"
# A dash after a word or a bracket is a subtraction or a hyphen, but Chinese has no spaces.
_SIGN = (
    rf"(?<![^\W\u2e80-\ud7ff])(?<!\)){_DASH}|(?:(?<=[=(])|(?<== )|(?<=\bis )){_DASH} "
    r"|[Nn]egative |(?<![\d)}] )(?<!\b[b-z] )[Mm]inus |负"
)
QUANTITY = re.compile(
    rf"(?:(?P<sign>{_SIGN})\**)?(?:\\?[$£€¥₹]|(?<={_DASH})\\pounds ?)?(?P<root>√|\\sqrt\{{)?"
    rf"(?P<digits>{_DIGITS})"
    r"(?P<tail>"
    rf"(?: (?P<numerator>\d+))?(?:/| / )(?P<denominator>{_DIGITS})"
    r"| ?(?P<vulgar>[¼-¾⅐-⅞])"
    r"|[eE](?P<exponent>[-+]?\d{1,3})(?!\d)"
    r"|(?P<scale>(?:[kKMB]|bn)\b| ?(?i:thousand|million|billion|trillion)\b)"
    r"|(?P<hour>:00)(?![\d:])"
    r"|(?P<power>[⁰¹²³⁴-⁹]+|\^\{?-?\d+| ?\\pi\b|π)"
    r")?"
)
_LATEX_SEPARATOR = re.compile(r"\{,\}|,\\!|(?<=\d)\\,(?=\d{3})")
_LATEX_FRACTION = re.compile(r"(?:(?<=\d)( ?))?\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}")
_LATEX_WORDS = re.compile(r"\\(?:text|math|mbox)\w*\{([^{}]*)\}")
_LATEX_LAYOUT = re.compile(r"(?:\\(?:(?:\w+style|q?quad|bf|rm|[lL]arge)\b|[ ,;:!]) *)+")
_UNIT_POWER = re.compile(
    r"\^(?:\\circ|\{\\circ\})|\\degree"
    r"|(?<=\d)( {0,3}(?:[cdmk]?m|m/s|ft|in|yd|mi|[a-z]{3,9}(?:s|et)))\^(?:[23]\b|\{[23]\})"
)
_EQUALS = re.compile(r"(?<![!<>])=")
_NO_WORDS = re.compile(r"(?:[^\w\n]|\d|and|or)*+")
_NOT_ONE_VALUE = re.compile(
    r"[<>≤≥≠]|!=|(?:\d!|\d +[nxyz]\b)[^=]{0,40}$|\d *(?:[,;]|or|and) *[a-z] *="
)
_DIGIT = re.compile(r"\d")
_OTHER_LATEX = re.compile(r"\\(?!text|math)[a-z]|\^")
# What makes a number one part of an expression, a time, a name or a numeral in another base.
_OPERATOR = r" ?(?:[-+*/\u00d7÷·⋅\u2212\u2013\u2217]|\\?times|\\cdot|\\div|plus|minus|divided by) ?"
_PART_BEFORE = re.compile(
    rf"(?:(?:[\d)}}π]|\b[b-z]|\ba(?= ?\+)){_OPERATOR}\(?|\d:|[A-Za-z]|[\w)}}][_^][{{(]?|\}}\{{"
    r"|(?:[√∛±]|\\pm|sqrt(?:\[\d\])?|\b(?:log|ln|sin|cos|tan)|root of) ?[({]?"
    r"|\b[a-z] ?(?:[<>]|\\[lgn]eq?) ?|(?:[≤≥≠]|[!<>]=) ?|\bnot )\Z"
)
_PART_AFTER = re.compile(
    rf"{_OPERATOR}(?:[\d(√π\\]|[nxyz]\b|sqrt|pi\b)|\}}\{{|:\d|\^(?!\{{?\\circ)|_[\d{{]|[₀-₉]|[a-dinxyz]{{1,3}}\b(?<!nd)"
    r"| ?(?:[√∛π±]|\\?(?:sqrt|pi|squared|cubed|halves|thirds)\b|\(?base \d)"
    r"|(?![ghlmps])[a-z\u03b1-\u03c9]\b"  # Any other letter is a variable, and no unit.
)
_OR_BEFORE = re.compile(r"\d[$*,]* +or +[$*]*\Z")
_OR_AFTER = re.compile(r"[$*,]* +or +[-\\$*]*\d")


@dataclass(frozen=True)
class Grader:
    """Gives 1 where the response and the label read as the same answer, and otherwise 0."""

    name: str
    read: Callable[[str], object]
    read_text_label: Callable[[str], object] | None = None  # Where it is stricter than `read`.

    def read_label(self, label: Any) -> object:
        text = label_text(label)
        answer = None if text is None else (self.read_text_label or self.read)(text)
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
    text = without_latex(answer.text)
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


def read_number(answer: FinalAnswer) -> Fraction | None:
    """A box holds one number and a marker's line starts with it. Prose ends with it."""
    text = without_latex(answer.text)
    is_box = answer.form == "box" or (answer.form == "tag" and _NO_WORDS.fullmatch(text))
    if is_box and _NOT_ONE_VALUE.search(text):
        return None
    if is_box or answer.form == "marker":
        # Here a dash before a space is a sign, where in prose it may be a bullet.
        text = re.sub(rf"^[ $]*({_DASH}) +", r"\1", _EQUALS.split(text)[-1])
    found = QUANTITY.search(text) if answer.form == "marker" else _last_quantity(text)
    if not found or (is_box and is_more_than_a_number(text)):
        return None
    return None if _is_a_part(found) or _is_one_of_two(found) else _value(found)


def without_latex(text: str) -> str:
    """Rewrites LaTeX's separators, layout, words and simple fractions as people type them."""
    # The patterns are slow on a long response, which seldom has what they look for.
    if any(separator in text for separator in ("{,}", ",\\!", "\\,")):
        text = _LATEX_SEPARATOR.sub(",", text)
    text = _LATEX_WORDS.sub(r"\1", _LATEX_LAYOUT.sub(" ", text))
    if "^" in text or "\\degree" in text:
        text = _UNIT_POWER.sub(r"\1", text)
    if "frac{" not in text:
        return text
    return _LATEX_FRACTION.sub(lambda m: f"{'' if m[1] is None else ' '}{m[2]}/{m[3]}", text)


def is_more_than_a_number(text: str) -> bool:
    return len(QUANTITY.findall(text)) > 1 or bool(_OTHER_LATEX.search(text))


def _is_a_part(found: re.Match[str]) -> bool:
    text, (start, end) = found.string, found.span()
    before = _PART_BEFORE.search(text, max(start - 16, 0), start)
    is_currency = before and before[0].isalpha() and found[0].startswith("$")  # As in US$5.
    return bool((before and not is_currency) or _PART_AFTER.match(text, end))


def _is_one_of_two(found: re.Match[str]) -> bool:
    """As in "17 or 18". But "0.25 or 25%" is one answer."""
    text, (start, end) = found.string, found.span()
    is_second = _OR_BEFORE.search(text, max(start - 16, 0), start)
    return bool(_OR_AFTER.match(text, end) or (is_second and "%" not in text[end : end + 2]))


def _last_quantity(text: str) -> re.Match[str] | None:
    """No quantity spans lines, so a long response is read from its end."""
    for line in filter(_DIGIT.search, reversed(text.split("\n"))):
        if last := deque(QUANTITY.finditer(line), maxlen=1):
            return last[0]
    return None


def _value(found: re.Match[str]) -> Fraction | None:
    def part(name: str) -> Fraction:
        return Fraction(Decimal(re.sub(r"[,\s]", "", found[name])))

    if found["root"] or found["power"] or (found["denominator"] and not part("denominator")):
        return None
    value = part("digits")
    if found["numerator"]:
        value += part("numerator") / part("denominator")
    elif found["denominator"]:
        value /= part("denominator")
    elif found["vulgar"]:
        value += Fraction(unicodedata.numeric(found["vulgar"])).limit_denominator(10)
    elif scale := (found["scale"] or "").strip():
        value *= 10 ** (_SCALES.get(scale) or _SCALES[scale.lower()])
    elif found["exponent"]:
        value *= Fraction(10) ** int(found["exponent"])
    return -value if found["sign"] else value
