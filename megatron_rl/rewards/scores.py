"""Turns what a reward function returned into a score for each sample."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from megatron_rl.samples import MAX_REWARD, Fault, RewardTerms
from megatron_rl.util.text import excerpt


@dataclass(frozen=True)
class Score:
    """Without a reward or a failure, the function abstained. `details` are logged only."""

    reward: float | None = None
    failure: str | None = None
    details: Mapping[str, float] = field(default_factory=dict)
    fault: Fault = "error"


@dataclass(frozen=True)
class SummedScore(Score):
    terms: RewardTerms = ()


def read_batch(
    result: Any, count: int, logged: Mapping[str, Sequence[Any]], key: str | None
) -> list[Score] | Score:
    """A single score is the failure of the whole call."""
    if not hasattr(result, "__len__") or isinstance(result, str | dict):
        return Score(failure=f"returned {excerpt(repr(result), 60)}, not a list")
    if len(result) != count:
        return Score(failure=f"returned {len(result)} rewards for {count} samples")
    columns = {name: values for name, values in logged.items() if len(values) == count}
    return [
        Score() if value is None else read_one(value, key, {k: v[n] for k, v in columns.items()})
        for n, value in enumerate(result)
    ]


def read_one(result: Any, key: str | None, logged: Mapping[str, Any] | None = None) -> Score:
    """`key` is --reward-key. Some of verl's scorers return a tuple, with the score first."""
    details = dict(logged or {})
    if isinstance(result, Mapping):
        keys = [name for name in ([key] if key else ["score", "reward"]) if name in result]
        if not keys:
            names = excerpt(list(result), 60)
            mend = f"--reward-key is {key!r}" if key else "name the reward's with --reward-key"
            return Score(failure=f"returned the keys {names}; {mend}")
        details |= {name: value for name, value in result.items() if name != keys[0]}
        result = result[keys[0]]
    elif isinstance(result, tuple) and result:
        result = result[0]
    if (reward := _number(result)) is None:
        limit = f"a finite number within ±{MAX_REWARD:g}"
        return Score(failure=f"returned {excerpt(repr(result), 60)}, not {limit}")
    numbers = {str(name): _number(value) for name, value in details.items()}
    return Score(reward, details={k: v for k, v in numbers.items() if v is not None})


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if hasattr(value, "__float__") and abs(float(value)) <= MAX_REWARD:
            return float(value)
    return None
