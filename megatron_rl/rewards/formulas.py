"""Finds the formula in an answer, whole, and writes it as LaTeX.

math-verify's own search takes any part that it can parse, such as the 4 of 4√2, and its own list
of units would drop the letters of 2ab.
"""

import re
from collections.abc import Callable
from unicodedata import normalize

from megatron_rl.rewards.final_answer import FinalAnswer

# Letters that are a product of variables, as mathematicians choose and order them.
_PRODUCT = r"(?:a?b?c?d?|m?n?|p?q?r?|u?v?w?|x?y?z?)(?![A-Za-z])"
_FUNCTION = r"(?:sqrt|pi|log|ln|exp|(?:arc)?(?:sin|cos|tan|cot|csc)|infinity|percent)(?![a-z])"
WORD = rf"(?!{_PRODUCT}|{_FUNCTION})[A-Za-z]{{2,}}\b"

_BRACES = r"\{(?:[^{}]|\{[^{}]*\})*+\}"
_ATOM = "|".join(
    [
        r"\$\$[^$]++\$\$|\\\[(?s:.{1,2000}?)\\\]|\\\(.{1,2000}?\\\)",
        r"\$(?:\\\$|(?! [a-z]{3,} )[^$\n])++\$(?!\d)",  # Two prices enclose no formula.
        rf"\\[A-Za-z]+|\\.|{_BRACES}|\$(?=\d)",
        r"\d++(?:[.:]\d++)*+(?: ?(?i:[ap]\.?m)\b|[A-Za-z]++)?|\.\d++",
        r"(?<![A-Za-z])[A-Za-z]++(?=[\d_^]| ?\+)|(?<=[_^+])[A-Za-z]++",
        # Variables and functions, but not the article, the pronoun or the s of "Ann's".
        rf"(?<![A-Za-z'\u2019])(?![aAI] [A-Za-z\d$]|{WORD})[A-Za-z]++(?![\w'\u2019])",
        r"[-+*/^_=<>()\[\]|%!\u0370-\u03ff]",
    ]
)
_FORMULA = re.compile(
    rf"(?P<denied>\bnot )?(?P<formula>(?:{_ATOM})(?: *+(?:,? ?(?:and|or) |,)? *+(?:{_ATOM}))*+)"
)
# Punctuation and operators that belong to the sentence around a formula.
_LOOSE_ENDS = re.compile(r"^(?:[\s=*/)\],!]|- )+|(?<![\s=*/(\[,!-])[\s=*/(\[,!-]+$")
_HAS_VALUE = re.compile(r"[\d\\$]|\w ?[-+*/^=<>] ?\w|\bpi\b")
_PLAIN_WORD = re.compile(rf"(?:^|\s\(?){WORD}")
_STATEMENT = re.compile(r"(?i:\banswers?(?: is\b| are\b|:)):?\s*")
_SENTENCE_END = re.compile(r"(?<![ap]\.m)\.(?:\s|$)|\n\n|\n(?=[A-Z])")

_UNIT_WORDS = r"(?!\s*(?:or|halves|thirds|fourths|fifths|tenths)\b)[A-Za-z\s./-]*"
_SHORT_UNIT = "[cdmk]m|[km]g|ft|in|yd|mi|m[lL]|lb|oz|hr|sq|mph|st|nd|rd|th"
_POWER = r"(?:\^\{?[23]\}?)?"
_UNIT = re.compile(
    r"(?<=[\d})a-z])(?:(?:\s|\\[ ,;!]|~)*+\\(?:text\w*|mbox|mathrm)\s*\{(?!\s*[ie]\s*\})"
    rf"{_UNIT_WORDS}\}}{_POWER})++$"
    rf"|(?<=[\d}})])(?:\s|\\ )++(?=[A-Za-z]{{3}}|(?:{_SHORT_UNIT})\b)(?={WORD})"
    rf"{_UNIT_WORDS}{_POWER}$"
    rf"|(?<=\d)(?:{_SHORT_UNIT}){_POWER}$"
)
_ONE_LETTER_UNIT = re.compile(r"^([-\d.,]+) [mgsL](?:/s|\^\{?[23]\}?)?$")
_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])")

# A letter with any primes. Commands, text and words are matched only to be passed over.
_VARIABLE = re.compile(
    r"\\(?:text|math|mbox|begin|end|operatorname)\w*\{[^{}]*\}|\\[A-Za-z]+|[A-Za-z]{4,}"
    r"|([A-Za-z]'*)"
)

_SYMBOLS = {"\u2212": "-", "\u2013": "-", "\u2044": "/", "\u2217": "*", "\u00d7": r"\times "}
_SYMBOLS |= {"·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "±": r"\pm ", "π": r"\pi "}
_SYMBOLS |= {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∞": r"\infty ", "\u222a": r"\cup "}
_SYMBOLS |= {"°": r"^\circ ", "√": r"\sqrt", "∛": r"\sqrt[3]"}
_OPERATORS = {"plus": "+", "minus": "-", "times": "*", "divided by": "/"}
_SUFFIXES = {"squared": "^2", "cubed": "^3", "thousand": r"\times 10^3", "million": r"\times 10^6"}
_SUFFIXES |= {"billion": r"\times 10^9", "trillion": r"\times 10^{12}"}
_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    ("[⁻⁰¹²³⁴-⁹]+", lambda found: f"^{{{normalize('NFKC', found[0])}}}"),
    ("[₀-₉]+", lambda found: f"_{{{normalize('NFKC', found[0])}}}"),
    (" ?([¼-¾⅐-⅞])", lambda found: f" {normalize('NFKC', found[1])}"),
    (r"(?<=\d) (\d+)[/\u2044](\d+)", r"\\frac{\1}{\2}"),
    (r"(?<=\d)(?: |\\,)(?=\d{3}\b)", ""),
    (r"(?:√|square root of) ?(?:(\d+(?:\.\d+)?|[a-z]\b)|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    (r"\*\*(\d+)", r"^{\1}"),
    (
        r"(?<!\d)(\d{0,20})\.(\d{0,20})\\(?:overline|bar) ?(?:\{(\d{1,99})\}|(\d))",
        lambda found: _repeating(found[1] or "0", found[2], found[3] or found[4]),
    ),
    (r"\\varnothing|∅|\\\{ *\\\}", r"\\emptyset "),
    (r"\^\{((?:\\prime ?)+)\}|\^\\prime|\u2032", lambda found: "'" * max(found[0].count("p"), 1)),
    (r"\bnegative (?=\d)", "-"),
    (rf"(?<=\d) ({'|'.join(_OPERATORS)}) (?=\d|[b-z]\b)", lambda found: _OPERATORS[found[1]]),
    (
        rf"(?<=\d)(?: | ?\\text\{{ ?)({'|'.join(_SUFFIXES)})\b(?:[a-z ]*\}})?",
        lambda found: _SUFFIXES[found[1]],
    ),
    (r"(?<![\\A-Za-z])(pi|sqrt|log|ln|sin|cos|tan|cot)(?![A-Za-z])", r"\\\1"),
]


def statement(answer: FinalAnswer) -> str | None:
    """Returns the part of the text that is given as the answer, if any part is."""
    if answer.form == "box":
        return answer.text
    *before, text = _STATEMENT.split(_unstyled(answer.text))
    if before:
        return _SENTENCE_END.split(text, maxsplit=1)[0]
    return None if answer.form == "prose" and "\n" in text else text.removesuffix(".")


def find_formula(answer: FinalAnswer) -> str:
    """A box is one formula. A sentence starts with the answer that it states, or ends with it."""
    stated = statement(answer) or ""
    if answer.form == "box" or (stated and not _is_sentence(stated)):
        return _as_latex(stated if answer.form == "box" else stated.rstrip("!"))
    if _STATEMENT.search(_unstyled(answer.text)) and (found := _formulas(stated)):
        return found[-1 if "=" in stated else 0]
    return next(reversed(_formulas(_unstyled(answer.text))), "")


def without_unit(formula: str) -> str:
    bare = _UNIT.sub("", _DELIMITER.sub("", formula).strip().removesuffix("."))
    return _ONE_LETTER_UNIT.sub(r"\1", bare)


def with_variables_apart(*formulas: str) -> list[str]:
    """math-verify reads R as r and f' as f, so each of those gets a letter that is not in use."""
    names = {name for formula in formulas for name in _VARIABLE.findall(formula) if name}
    if all(len(formula) == 1 for formula in formulas):  # A choice, such as B, in either case.
        return list(formulas)
    lower = set(filter(str.islower, names))
    merged = [name for name in sorted(names) if "'" in name or name.swapcase() in lower]
    spare = [letter for letter in "ghjkmnpqsuvw" if names.isdisjoint((letter, letter.upper()))]
    letters = dict(zip(merged, spare, strict=False))
    return [_VARIABLE.sub(lambda found: letters.get(found[1], found[0]), one) for one in formulas]


def _repeating(whole: str, fixed: str, period: str) -> str:
    numerator = int(whole + fixed + period) - int(whole + fixed)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _unstyled(text: str) -> str:
    """Takes out Markdown's bold, italics and code."""
    text = re.sub(r"(?<![\da-z)])\*\*|\*\*(?!\d)|`", "", text)  # But 2**3 is a power.
    return re.sub(r"(?<!\S)\*([^\s*]+)\*(?!\w)", r"\1", text)


def _is_sentence(text: str) -> bool:
    outside = re.sub(_BRACES, "", text)
    return bool(_PLAIN_WORD.search(outside) or re.search(r": |[^\W\x00-\u2fff]", outside))


def _formulas(text: str) -> list[str]:
    runs = (found["formula"] for found in _FORMULA.finditer(_as_latex(text)) if not found["denied"])
    return [_trimmed(run) for run in runs if _HAS_VALUE.search(run)]


def _trimmed(run: str) -> str:
    """Drops a bracket of the sentence's, as in "(she has 18)". An interval's need not match."""
    run = _LOOSE_ENDS.sub("", run)
    surplus = sum(map(run.count, "([")) - sum(map(run.count, ")]"))
    return run.removeprefix("(") if surplus > 0 else run.removesuffix(")") if surplus else run


def _as_latex(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text.translate(str.maketrans(_SYMBOLS))
