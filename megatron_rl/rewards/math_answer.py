"""`--rm-type math` and `deepscaler`. They run in a worker, since sympy can take without bound."""

import cmath
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

from megatron_rl.rewards.final_answer import Answer, after_thinking, final_answer
from megatron_rl.rewards.graders import label_text

_SMALL = 0.01
_DELIMITED = re.compile(r"(?<!\\)\$.*\$|\\[(\[]")
_WORD = re.compile(r"(?<![\\{\w])[A-Za-z]{3,}\b(?![({}])")
_LATEX = re.compile(r"\\[A-Za-z]|\^")
_COLLECTIONS = ("Tuple", "Interval", "FiniteSet")


def math(solution_str: str, ground_truth: Any) -> float:
    answer = final_answer(solution_str)
    gold = _gold(label_text(ground_truth) or str(ground_truth))
    if answer is None:
        return 0.0
    # A set's members may have a box each, which math-verify joins.
    is_spread = answer.form == "box" and type(gold[0]).__name__ == "FiniteSet"
    return float(
        _are_equal(gold, _parsed(answer))
        or (is_spread and _are_equal(gold, parse(after_thinking(solution_str))))
    )


def deepscaler(solution_str: str, ground_truth: Any) -> float:
    """As in slime, only a box counts, and only after `</think>` or `###Response`."""
    mark = "</think>" if "</think>" in solution_str else "###Response"
    _, found, reply = solution_str.rpartition(mark)
    answer = final_answer(reply)
    return math(reply, ground_truth) if found and answer and answer.form == "box" else 0.0


def _parsed(answer: Answer) -> Any:
    """math-verify looks for LaTeX only between delimiters, so a bare formula gets a box."""
    is_prose = answer.form == "prose" or (answer.form != "box" and _is_sentence(answer.text))
    return parse(answer.text if is_prose else f"\\boxed{{{answer.text}}}")


def _is_sentence(text: str) -> bool:
    """Read as a sentence, a bare formula with a unit would be cut to one of its numbers."""
    has_plain_number = re.search(r"\d", text) and not _LATEX.search(text)
    return bool(_DELIMITED.search(text) or (has_plain_number and _WORD.search(text)))


@lru_cache(maxsize=1024)
def _gold(label: str) -> Any:
    """A label is bare LaTeX, unless it is a worked solution."""
    label = label.rpartition("####")[2].strip()
    answer = final_answer(label)
    if answer and answer.form == "prose" and label.replace("\\$", "").count("$") < 2:
        answer = Answer(label, "box")
    solution = after_thinking(label)
    gold = answer and (parse(solution) if solution.count("\\boxed") > 1 else _parsed(answer))
    if not gold:
        raise ValueError(f"math-verify finds no answer in the label {label!r}")
    return gold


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
