"""Finds the prompt and the label in a row."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.text import excerpt

Prompt = str | list[dict[str, Any]]

INPUT_KEYS = ("prompt", "messages", "question", "problem", "input")
LABEL_KEYS = ("reward_model", "label", "answer", "solution", "ground_truth")
_UNSUPPORTED = ("images", "image", "tools")
_SPECIAL = frozenset(["system", *_UNSUPPORTED])


def column_name(name: object) -> str:
    """Case, spaces and dashes do not tell columns apart."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def split_row(
    row: Mapping[str, Any], input_key: str | None = None, label_key: str | None = None
) -> tuple[Prompt, Any, dict[str, Any]]:
    """The row's prompt, its label (None where it has none) and its other columns."""
    keys = find_keys(row, input_key, label_key)
    return *read_columns(row, *keys), {key: value for key, value in row.items() if key not in keys}


def read_columns(
    row: Mapping[str, Any], input_key: str, label_key: str | None
) -> tuple[Prompt, Any]:
    label = row[label_key] if label_key else None
    if isinstance(label, dict) and "ground_truth" in label:
        label = label["ground_truth"]
    prompt = _as_prompt(row[input_key], input_key)
    if _SPECIAL.isdisjoint(row):
        return prompt, label
    for column in _UNSUPPORTED:
        if row.get(column):
            raise InputError(
                f"the column {column!r} would not reach the prompt; move it into the text"
            )
    if system := row.get("system"):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if messages[0]["role"] != "system":
            prompt = [{"role": "system", "content": str(system)}, *messages]
    return prompt, label


def find_keys(
    row: Mapping[str, Any], input_key: str | None, label_key: str | None
) -> tuple[str, str | None]:
    if type(row) is not dict and not isinstance(row, Mapping):
        raise InputError(f"a row must be an object with named columns, not {excerpt(row, 60)}")
    inputs, labels = _candidates(tuple(row), input_key, label_key)
    return _first_filled(row, inputs) or inputs[0], _first_filled(row, labels)


def is_message(item: Any) -> bool:
    return (
        isinstance(item, Mapping)
        and isinstance(item.get("role"), str)
        and isinstance(item.get("content"), str)
    )


def _first_filled(row: Mapping[str, Any], keys: list[str]) -> str | None:
    for key in keys:
        if row[key] is not None:
            return key
    return None


@lru_cache(maxsize=256)
def _candidates(
    columns: tuple[str, ...], input_key: str | None, label_key: str | None
) -> tuple[list[str], list[str]]:
    def find(given: str | None, usual: tuple[str, ...], flag: str) -> list[str]:
        found = []
        for name in [given] if given else usual:
            alike = (
                [name]
                if name in columns
                else [c for c in columns if column_name(c) == column_name(name)]
            )
            if len(alike) > 1:
                raise InputError(f"the columns {excerpt(alike)} read alike; choose with {flag}")
            found += alike
        if given and not found:
            raise InputError(f"no column {given!r} ({flag}) among {excerpt(list(columns), 200)}")
        return found

    inputs = find(input_key, INPUT_KEYS, "--input-key")
    if not inputs:
        raise InputError(
            f"no prompt column ({', '.join(INPUT_KEYS)}) among {excerpt(list(columns), 200)}; "
            "name it with --input-key"
        )
    if not input_key and column_name(inputs[0]) == "input" and "instruction" in columns:
        raise InputError(
            "the prompt is split over 'instruction' and 'input'; join them, or use --input-key"
        )
    return inputs, find(label_key, LABEL_KEYS, "--label-key")


def _as_prompt(value: Any, key: str) -> Prompt:
    if value is None or isinstance(value, str):
        if not value or value.isspace():
            raise InputError(f"the prompt in {key!r} is empty")
        return value
    if not isinstance(value, list | tuple) or not all(map(is_message, value)):
        raise InputError(
            f"{key!r} must be text, or a list of messages whose role and content are text, "
            f"not {excerpt(value, 80)}"
        )
    # Parquet fills in a None for a key that only some messages have.
    messages = [{k: v for k, v in message.items() if v is not None} for message in value]
    if messages and messages[-1]["role"] == "assistant":
        messages.pop()  # A worked answer, which the policy must not see.
    if not messages:
        raise InputError(f"{key!r} has no message to answer")
    return messages
