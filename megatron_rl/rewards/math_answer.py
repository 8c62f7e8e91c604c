"""`--rm-type math` and `deepscaler`. They run in a worker, since sympy can take without bound."""

import cmath
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from megatron_rl.rewards.final_answer import FinalAnswer, boxes_at_end, final_answer
from megatron_rl.rewards.formulas import (
    WORD,
    find_formula,
    statement,
    with_variables_apart,
    without_unit,
)
from megatron_rl.rewards.graders import label_text

_SMALL = 0.01
_LONGEST = 1000
_ADJACENT_NUMBERS = re.compile(r"(?:^|[\s=(,+-])\d+ +\d")
_ARITHMETIC = re.compile(r"(?:[-+*=\d ()$]|\\times|\\cdot)++")
_COLLECTIONS = ("Tuple", "Interval", "FiniteSet")
_LATEX = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False),
)

_MARKUP = re.compile(r"\\(?:text|math|mbox|operatorname)\w*|\\[ ,;!()\[\]]|[{}$~\"*]")
_WORDS = re.compile(r"(?:[^\W\d_]|[\s,.'!-])+")
_HAS_WORD = re.compile(rf"(?<![A-Za-z]){WORD}|[^\W\d\x00-\u03ff]")
_LIST_SEPARATOR = re.compile(r",(?: and\b)?|\band\b")
_TIME = re.compile(
    r"(?P<hour>[01]?\d|2[0-4])(?P<rest>(?::[0-5]\d){1,2}|(?=[ap]\.?m))(?:(?P<half>[ap])\.?m\.?)?",
    re.IGNORECASE,
)
_DATE_OR_RATIOS = re.compile(r"\d{4}-\d\d-\d\d|\d\d?([-/])\d\d?\1\d{4}|\d+(?::\d+){2,}")
_NUMERAL = re.compile(r"\(?(?P<digits>-?[\dA-F.]+)\)?(?:(?:_|\(?base)\(?(?P<base>\d+)\)?)?")
_BASE = re.compile(r"(?<=\d)_(\d+|[a-z]+)")
_SPELLED = re.compile(rf"(?<![\\A-Za-z])(?=[a-z]{{3}})(?=[a-z]*[aeiou]){WORD}")
_MEASURES = (
    *("mm|millimet(?:er|re)", "cm|centimet(?:er|re)", "m|met(?:er|re)", "km|kilomet(?:er|re)"),
    *("in|inch(?:es)?", "ft|foot|feet", "yd|yard", "mi|mile", "g|gram", "kg|kilogram", "cent"),
    *("s|sec|second", "min|minute", "h|hr|hour", "day", "week", "month", "year", "dollar"),
)
_MEASURE = re.compile(
    r"(?:\d|\\pi|π)(?:\s+|(?=[a-z]{2}))(?:(?:sq\.?|square|cubic)\s+)?"
    rf"(?:{'|'.join(f'({names})' for names in _MEASURES)})s?"
    r"(?:\s*+(?:\^\s*[23]|[²³]|squared|cubed))?\.?$"
)


def math(solution_str: str, ground_truth: Any) -> float:
    label = _read_label(label_text(ground_truth) or str(ground_truth))
    if (answer := final_answer(solution_str)) is None:
        return 0.0
    if (is_same := compare_literally(label, answer)) is not None:
        return float(is_same)
    if not (gold := _parsed(_formula(label))):
        raise ValueError(f"math-verify finds no answer in the label {ground_truth!r}")
    # A set's members may have a box each.
    is_spread = answer.form == "box" and type(gold[0]).__name__ == "FiniteSet"
    is_right = _agree(label, answer) or (is_spread and _agree(label, boxes_at_end(solution_str)))
    return float(is_right and not _is_false(answer))


def deepscaler(solution_str: str, ground_truth: Any) -> float:
    """As in slime, only a box counts, and only after `</think>` or `###Response`."""
    mark = "</think>" if "</think>" in solution_str else "###Response"
    _, found, reply = solution_str.rpartition(mark)
    answer = final_answer(solution_str) and final_answer(reply)
    return math(reply, ground_truth) if found and answer and answer.form == "box" else 0.0


def _read_label(label: str) -> FinalAnswer:
    """A label is bare LaTeX, unless it is a worked solution."""
    text = label.rpartition("####")[2].strip()
    if (answer := final_answer(text)) is None:
        raise ValueError(f"math-verify finds no answer in the label {label!r}")
    if answer.form == "box":
        return boxes_at_end(text)
    is_bare = answer.form == "prose" and text.replace("\\$", "").count("$") < 2
    return FinalAnswer(text, "box") if is_bare else answer


def _formula(answer: FinalAnswer) -> str:
    return without_unit(find_formula(answer))


def _agree(label: FinalAnswer, answer: FinalAnswer) -> bool:
    return _are_equal(*map(_parsed, with_variables_apart(_formula(label), _formula(answer))))


def _is_false(answer: FinalAnswer) -> bool:
    """math-verify looks only at the right side of 2=3."""
    if not _ARITHMETIC.fullmatch(statement(answer) or ""):
        return False
    *sides, last = (_parsed(side.strip()) for side in _formula(answer).split("="))
    return not all(verify(last, side) for side in sides if side)


@lru_cache(maxsize=1024)
def _parsed(formula: str) -> Any:
    """A formula that cannot be parsed whole stays text, which only the same text equals."""
    # The parser would add up "2 3", and spend seconds on a response that repeats itself.
    if not formula or len(formula) > _LONGEST or _ADJACENT_NUMBERS.search(formula):
        return [formula] if formula else []
    return parse(f"\\boxed{{{formula}}}", [_LATEX], extraction_mode="first_match")


def _are_equal(gold: Any, found: Any) -> bool:
    """math-verify rounds to six decimal places, which makes all small numbers equal."""
    if not verify(gold, found):
        return False
    pairs = zip(_numbers(gold[0]), _numbers(found[0]), strict=False)
    return all(max(abs(a), abs(b)) >= _SMALL or cmath.isclose(a, b, rel_tol=1e-3) for a, b in pairs)


def _numbers(value: Any) -> list[complex]:
    """Returns the value of a number, of an equation's right side, or of a collection's members."""
    value, numbers = getattr(value, "rhs", value), []
    kind = type(value).__name__
    for member in value.args if kind in _COLLECTIONS else [value]:
        if getattr(member, "is_number", False):
            with suppress(TypeError):  # Sympy cannot evaluate it, so math-verify's word stands.
                numbers.append(complex(member.doit().evalf(chop=False)))
    return sorted(numbers, key=lambda z: (z.real, z.imag)) if kind == "FiniteSet" else numbers


def compare_literally(label: FinalAnswer, answer: FinalAnswer) -> bool | None:
    """Compares answers that are not algebra, in which listen = silent, 4:30 = 2:15 and 11_2 = 11_3.

    Returns None for any other answer.
    """
    words = _unmarked(statement(label) or "")
    if _WORDS.fullmatch(words) and _HAS_WORD.search(words):
        said = (statement(answer) or "", find_formula(answer))
        return any(_items(words) == _items(_unmarked(text)) for text in said)
    right, given = (_unmarked(find_formula(one)) for one in (label, answer))
    if _has_other_words(right, given) or _has_other_measure(label, answer):
        return False
    right, given = ("".join(text.split()) for text in (right, given))
    time, given_time = _TIME.fullmatch(right), _TIME.fullmatch(given)
    if time or given_time:
        return bool(time and given_time and _is_same_time(time, given_time))
    if _DATE_OR_RATIOS.fullmatch(right):
        return right == given
    bases = [set(_BASE.findall(text)) for text in (right, given)]
    if all(bases) and bases[0] != bases[1]:
        return False
    return _is_same_numeral(_NUMERAL.fullmatch(right), _NUMERAL.fullmatch(given))


def _unmarked(text: str) -> str:
    return _MARKUP.sub("", text).strip()


def _items(words: str) -> list[list[str]]:
    """The items of a list may come in any order, as the members of a set may."""
    return sorted(
        re.findall(r"[^\s.'!-]+", item) for item in _LIST_SEPARATOR.split(words.casefold())
    )


def _has_other_words(right: str, given: str) -> bool:
    """Whether a word within the label's formula has its letters in another order."""
    ours, theirs = (set(_SPELLED.findall(text.lower())) for text in (right, given))
    return any(sorted(a) == sorted(b) for a in ours - theirs for b in theirs - ours)


def _has_other_measure(label: FinalAnswer, answer: FinalAnswer) -> bool:
    """Either side may leave its unit out, but 3 cm is neither 3 km nor 3 cm²."""
    right, given = (
        _MEASURE.search(_MARKUP.sub(" ", statement(one) or "").strip()) for one in (label, answer)
    )
    return bool(right and given and _unit(right) != _unit(given))


def _unit(measure: re.Match[str]) -> tuple[int | None, int]:
    text = measure[0][1:]
    power = 3 if re.search("[3³]|cub", text) else 2 if re.search("[2²]|sq", text) else 1
    return measure.lastindex, power


def _is_same_time(right: re.Match[str], given: re.Match[str]) -> bool:
    if (right["rest"] or ":00") != (given["rest"] or ":00"):
        return False
    if right["half"] and given["half"]:
        return _hour(right) == _hour(given)
    return int(right["hour"]) == int(given["hour"]) or _hour(right) == _hour(given)


def _hour(time: re.Match[str]) -> int:
    hour = int(time["hour"])
    return hour % 12 + 12 * (time["half"].lower() == "p") if time["half"] else hour


def _is_same_numeral(right: re.Match[str] | None, given: re.Match[str] | None) -> bool | None:
    """A question names the base that it wants, so either side may leave it out."""
    # With no digit, A_1 is a variable.
    numerals = [one for one in (right, given) if one and one["base"]]
    if not any(re.search(r"\d|..", one["digits"]) for one in numerals):
        return None
    is_same = right and given and right["digits"] == given["digits"]
    return bool(is_same) and len({one["base"] for one in numerals}) == 1
