"""A sample as a row of a recording, in the layout of slime and miles."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np
import torch

from megatron_rl.errors import InputError
from megatron_rl.record import (
    KEPT_FLOOR,
    KEPT_LOG_MASS,
    LOSS_MASK,
    ROLLOUT_LOG_PROBS,
    ROUTES,
    TOP_LOG_PROBS,
    TOP_TOKENS,
    WEIGHT_VERSIONS,
    Record,
)
from megatron_rl.replay import images
from megatron_rl.samples import MAX_REWARD, FinishReason, Outcome, RewardTerms, Routes, Sample
from megatron_rl.util.text import excerpt, printable

EXPERTS = "rollout_routed_experts"  # slime's key for the routes.
COLUMNS = "columns"  # By name, those of a record that have no key of their own.
IMAGE_DATA = "image_data"  # The bytes by digest, which a file has only once.
_KEYED = (LOSS_MASK, ROLLOUT_LOG_PROBS, ROUTES, WEIGHT_VERSIONS)
_LISTED = (TOP_TOKENS, TOP_LOG_PROBS, KEPT_LOG_MASS, KEPT_FLOOR)
_NEEDED = ("tokens", "response_length", "reward", "group_index")
_REASONS: dict[str, FinishReason] = {"completed": "stop", "truncated": "length", "failed": "failed"}
_STATUSES = {reason: status for status, reason in _REASONS.items()}


def to_row(record: Record) -> dict[str, Any]:
    """Returns a row whose per-token values are arrays, which each format stores in its own way."""
    sample, columns = record.info, record.columns
    return {
        "index": int(sample.index),
        "group_index": int(sample.group_index),
        "prompt": as_json_value(sample.prompt, "prompt"),
        "label": as_json_value(sample.label, "label"),
        "response": str(sample.response),
        "tokens": record.tokens,
        "response_length": len(record.response),
        "reward": None if sample.reward is None else float(sample.reward),
        "loss_mask": columns.get(LOSS_MASK),
        "rollout_log_probs": columns.get(ROLLOUT_LOG_PROBS),
        "status": _STATUSES[sample.finish_reason] if sample.finish_reason else "pending",
        "metadata": as_json_value(sample.metadata, "metadata"),
        "policy_version": as_json_value(sample.policy_version, "policy_version"),
        "weight_versions": columns.get(WEIGHT_VERSIONS),
        EXPERTS: columns.get(ROUTES),
        "messages": as_json_value(sample.messages, "messages"),
        "segment": int(sample.segment),
        "outcome": sample.outcome,
        "failure": sample.failure and printable(str(sample.failure)),
        "task": str(sample.task) or None,
        "reward_terms": as_json_value(sample.reward_terms, "reward_terms"),
        COLUMNS: {name: values for name, values in columns.items() if name not in _KEYED},
        images.KEY: images.entries(record.images),
        IMAGE_DATA: {image.digest: image.data for image in record.images},
    }


def with_lists(row: dict[str, Any]) -> dict[str, Any]:
    """Returns the row as a `.pt` file has it: with lists, and with tensors for further columns."""
    row = {k: v for k, v in row.items() if k != IMAGE_DATA and (k != images.KEY or v)}
    routes, columns = row[EXPERTS], row.pop(COLUMNS)
    row |= {key: v.tolist() for key, v in row.items() if isinstance(v, np.ndarray) and v.ndim == 1}
    row[EXPERTS] = None if routes is None else torch.tensor(routes)
    return row | ({COLUMNS: {n: torch.tensor(v) for n, v in columns.items()}} if columns else {})


def from_row(row: Any, place: int) -> Sample:
    if not isinstance(row, Mapping):
        raise InputError(f"expected a dict, not {excerpt(repr(row), 60)}")
    for key in _NEEDED:
        if key not in row:
            raise InputError(f"it has no {key!r}")
    tokens, length = _numbers(row, "tokens", int) or (), _whole(row, "response_length")
    if not all(0 <= token < 2**31 for token in tokens):
        raise InputError("'tokens' holds an id that is negative or too large for any vocabulary")
    if length > len(tokens):
        raise InputError(f"'response_length' is {length}, but it has only {len(tokens)} tokens")
    reward, mask = row["reward"], _numbers(row, "loss_mask", int)
    if reward is not None and not (isinstance(reward, Real) and math.isfinite(reward)):
        raise InputError(f"'reward' must be a finite number, not {excerpt(repr(reward), 60)}")
    if not set(mask or ()) <= {0, 1}:
        raise InputError("'loss_mask' must hold only 0 and 1")
    if not isinstance(row.get("metadata") or {}, Mapping):
        raise InputError("'metadata' must be a dict")
    messages = row.get("messages")
    if messages is not None and not (
        isinstance(messages, list) and all(map(_is_message, messages))
    ):
        raise InputError("'messages' must be a list of dicts, each with a 'role'")
    if row.get("outcome") not in (None, *get_args(Outcome)):
        raise InputError(f"'outcome' must be one of {', '.join(get_args(Outcome))}")
    for key in ("failure", "task"):
        if not isinstance(row.get(key), str | None):
            raise InputError(f"{key!r} must be text")

    def optional(key: str, default: Any) -> Any:
        return default if row.get(key) is None else _whole(row, key)

    return Sample(
        index=optional("index", place),
        group_index=_whole(row, "group_index"),
        prompt=row.get("prompt") or "",
        label=row.get("label"),
        response=str(row.get("response") or ""),
        prompt_tokens=tokens[: len(tokens) - length],
        response_tokens=tokens[len(tokens) - length :],
        reward=None if reward is None else float(reward),
        loss_mask=mask,
        rollout_log_probs=_numbers(row, "rollout_log_probs", float),
        finish_reason=_REASONS.get(str(row.get("status"))),
        metadata=row.get("metadata") or {},
        policy_version=optional("policy_version", None),
        weight_versions=_numbers(row, "weight_versions", int),
        routes=None if row.get(EXPERTS) is None else _routes(row[EXPERTS]),
        messages=messages,
        segment=optional("segment", 0),
        outcome=row.get("outcome"),
        failure=row.get("failure"),
        task=row.get("task") or "",
        reward_terms=_reward_terms(row.get("reward_terms")),
        images=images.images_of(row.get(images.KEY) or [], row.get(IMAGE_DATA, {}).get),
    )


def from_rows(rows: Sequence[Any], place: int, check: Callable[[Sample], None]) -> Record:
    """Takes the rows of one episode's segments, or the single row of any other sample."""
    segments = [from_row(row, place) for row in rows]
    for number, segment in enumerate(segments):
        if segment.segment != number:
            raise InputError(
                f"segment {segment.segment} stands where {number} belongs; an episode's segments "
                "must follow each other from 0"
            )
        for name in ("index", "group_index", "reward", "task"):
            if getattr(segment, name) != getattr(segments[0], name):
                raise InputError(f"segment {number} has another {name!r} than segment 0")
        check(segment)
    return Record.of_segments(list(map(_with_columns, map(Record.of, segments), rows)))


def _with_columns(record: Record, row: Mapping[str, Any]) -> Record:
    columns = row.get(COLUMNS) or {}
    if not (isinstance(columns, dict) and all(map(_is_column, columns, columns.values()))):
        raise InputError(f"{COLUMNS!r} must be a dict of further columns, each an array of numbers")
    record = record.with_columns(**columns)
    _check_listed(record)
    return record


def _check_listed(record: Record) -> None:
    """The loss reads these columns unasked."""
    shapes = {name: record.columns[name].shape for name in record.columns.keys() & _LISTED}
    if not shapes:
        return
    listed = record.columns.get(TOP_TOKENS, np.empty(0))
    wanted = dict(zip(_LISTED, [listed.shape] * 2 + [listed.shape[:1]] * 2, strict=True))
    is_whole = (KEPT_FLOOR in shapes) == (KEPT_LOG_MASS in shapes)
    if not (is_whole and shapes.items() <= wanted.items() and listed.ndim == 2):
        raise InputError(f"its columns {', '.join(sorted(shapes))} do not fit each other")
    if listed.dtype.kind != "i" or (listed < -1).any():
        raise InputError(f"its column {TOP_TOKENS} must hold token ids, and -1")


def _is_column(name: Any, values: Any) -> bool:
    is_array = isinstance(values, np.ndarray | torch.Tensor) and values.ndim > 0
    is_numeric = is_array and re.fullmatch(r"(torch\.)?(u?int\d+|float\d+|bool)", str(values.dtype))
    return bool(is_numeric) and isinstance(name, str) and name not in _KEYED


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)


def _reward_terms(value: Any) -> RewardTerms | None:
    def is_term(term: Any) -> bool:
        numbers = term[:1] if term[1:] == [None] else term
        return len(term) == 2 and all(
            isinstance(n, float | int) and abs(n) <= MAX_REWARD for n in numbers
        )

    if value is None:
        return None
    if not (isinstance(value, list) and all(isinstance(t, list) and is_term(t) for t in value)):
        raise InputError(
            "'reward_terms' must be a list of pairs, each a weight and a score or None"
        )
    return tuple(map(tuple, value))


def _routes(value: Any) -> Routes:
    try:
        array = np.asarray(value)
        if array.ndim == 3 and array.dtype.kind in "iu" and (array == array.astype("<i2")).all():
            return Routes.of(array)
    except (ValueError, TypeError):
        pass
    raise InputError(f"{EXPERTS!r} must be whole numbers, shaped [tokens, layers, experts a token]")


def as_json_value(value: Any, name: str) -> Any:
    """As JSON would hold it, so that both formats give it back and neither needs code to."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, list | tuple):
        return [as_json_value(item, name) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {str(key): as_json_value(item, f"{name}[{key!r}]") for key, item in value.items()}
    raise InputError(
        f"{name} is {excerpt(repr(value), 60)}; a recording holds only numbers, text, None, "
        "lists, and dicts with text keys"
    )


def _whole(row: Mapping[str, Any], key: str) -> int:
    value = row[key]
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise InputError(f"{key!r} must be a whole number, not {excerpt(repr(value), 60)}")
    return value


def _numbers(row: Mapping[str, Any], key: str, kind: type) -> tuple[Any, ...] | None:
    values = row.get(key)
    if values is None:
        return None
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or not set(map(type, values)) <= {bool, int, kind}:
        raise InputError(f"{key!r} must be a list of {kind.__name__}")
    return tuple(map(kind, values))
