"""Finds the prompt and the label in a row."""

from collections.abc import Mapping
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.text import excerpt

Prompt = str | list[dict[str, Any]]

INPUT_KEYS = ("prompt", "messages", "question", "problem", "input")
LABEL_KEYS = ("label", "answer", "solution", "ground_truth", "reward_model")


def split_row(
    row: Mapping[str, Any], input_key: str | None = None, label_key: str | None = None
) -> tuple[Prompt, Any, dict[str, Any]]:
    """The row's prompt, its label (None where it has none) and its other columns."""
    input_key, label_key = find_keys(row, input_key, label_key)
    label = row[label_key] if label_key else None
    if isinstance(label, Mapping) and "ground_truth" in label:
        label = label["ground_truth"]
    rest = {key: value for key, value in row.items() if key not in (input_key, label_key)}
    return _as_prompt(row[input_key], input_key), label, rest


def find_keys(
    row: Mapping[str, Any], input_key: str | None, label_key: str | None
) -> tuple[str, str | None]:
    if not isinstance(row, Mapping):
        raise InputError(f"a row must be an object with named columns, not {excerpt(row, 60)}")
    found = _find_key(row, input_key, INPUT_KEYS, "--input-key")
    if found is None:
        raise InputError(
            f"no prompt column ({', '.join(INPUT_KEYS)}) among {_columns(row)}; "
            "name it with --input-key"
        )
    return found, _find_key(row, label_key, LABEL_KEYS, "--label-key")


def _find_key(
    row: Mapping[str, Any], given: str | None, usual: tuple[str, ...], flag: str
) -> str | None:
    if given is not None:
        if given not in row:
            raise InputError(f"no column {given!r} ({flag}) among {_columns(row)}")
        return given
    return next((key for key in usual if row.get(key) is not None), None)


def _columns(row: Mapping[str, Any]) -> str:
    return excerpt(list(row), 200)


def _as_prompt(value: Any, key: str) -> Prompt:
    if isinstance(value, str):
        if not value.strip():
            raise InputError(f"the prompt in {key!r} is empty")
        return value
    if not isinstance(value, list | tuple) or not all(is_message(item) for item in value):
        raise InputError(
            f"{key!r} must be text, or a list of messages whose role and content are text, "
            f"not {excerpt(value, 80)}"
        )
    messages = [dict(message) for message in value]
    if messages and messages[-1]["role"] == "assistant":
        messages.pop()  # A worked answer, which the policy must not see.
    if not messages:
        raise InputError(f"{key!r} has no message to answer")
    return messages


def is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and all(
        isinstance(item.get(part), str) for part in ("role", "content")
    )
