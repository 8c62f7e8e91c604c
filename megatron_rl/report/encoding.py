"""Writes the page's data as JSON that can stand inside a script element."""

import json
import math
from collections.abc import Iterable


def encode(value: object) -> bytes:
    """With no `<` left, no text can end the element. Lone surrogates become JSON's own escapes."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode(errors="backslashreplace")


def number(value: float) -> float | str:
    """Keeps seven digits. JSON has no number for NaN and the infinities, so they become text."""
    return float(f"{value:.7g}") if math.isfinite(value) else json.dumps(value)


def numbers(values: Iterable[float]) -> list[float | str]:
    return [number(value) for value in values]
