"""`--rm-type math`. It runs in a worker, since sympy can take without bound."""

from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import parse, verify


def math(solution_str: str, ground_truth: Any) -> float:
    is_float = isinstance(ground_truth, float)
    label = f"{Decimal(str(ground_truth)):f}" if is_float else str(ground_truth)
    return float(verify(_gold(label), parse(solution_str)))


@lru_cache(maxsize=1024)
def _gold(label: str) -> Any:
    """A label is bare LaTeX, unless it is a worked solution."""
    label = label.rpartition("####")[2].strip()
    is_marked = "\\boxed" in label or label.replace("\\$", "").count("$") > 1
    gold = parse(label if is_marked else f"\\boxed{{{label}}}")
    if not gold:
        raise ValueError(f"math-verify finds no answer in the label {label!r}")
    return gold
