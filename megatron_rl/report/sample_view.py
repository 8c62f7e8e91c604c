"""Checks a line of samples.jsonl, and turns it into the plain texts that the page shows."""

import json
import re
from dataclasses import dataclass
from types import NoneType
from typing import Any

from megatron_rl.metrics.files import THUMBNAILS
from megatron_rl.report.json_io import NUMBER, Fields, JsonObject, check_fields, number
from megatron_rl.rows.messages import reasoning_of
from megatron_rl.util.secrets import masked

LONGEST_TEXT = 8_000
_LONGEST_CONVERSATION = 24_000
_SHORTEST_CUT_TEXT = 200
_MOST_VALUES = 2_000
# An agent runs its own tools, so only a result's words can say that the call failed. These are the
# forms of our own loop, of JSON APIs, of the OpenAI Agents SDK and of Python.
_ERROR_TEXT = re.compile(
    r"""\s*(\{\s*(['"])error\2\s*:\s*(['"](?!['"])|\{(?!\})|true)"""
    r"|An error occurred while |Error( executing tool \S+)?: |Traceback \(most recent call last\))"
)

_FIELDS: Fields = {
    "group": (int, NoneType),
    "index": (int, NoneType),
    "prompt": (str, list, NoneType),
    "response": (str, NoneType),
    "reward": (*NUMBER, NoneType),
    "advantage": (*NUMBER, NoneType),
    "finish_reason": (str, NoneType),
    "response_tokens": (int, NoneType),
    "conversations": (list, NoneType),
    "failure": (str, NoneType),
    "outcome": (str, NoneType),
    "step_samples": (int, NoneType),
    "task": (str, NoneType),
    "tokens": (list, NoneType),
    "values": (list, NoneType),
    THUMBNAILS: (dict, NoneType),
}


def check_sample(record: JsonObject) -> None:
    check_fields(record, _FIELDS)
    for name in ("reward", "advantage"):
        float(record.get(name) or 0)  # This refuses a whole number that is too large.
    if isinstance(record.get("prompt"), list) and not _is_messages(record["prompt"]):
        raise ValueError("'prompt' must be text or a list of messages")
    if not all(map(_is_messages, record.get("conversations") or ())):
        raise ValueError("'conversations' must be a list of lists of messages")
    tokens, values = (record.get(name) or [] for name in ("tokens", "values"))
    if len(tokens) != len(values) or not all(isinstance(token, str) for token in tokens):
        raise ValueError("'tokens' must have a text for each of the 'values'")
    if not all(type(value) in NUMBER and abs(value) < 1e300 for value in values):
        raise ValueError("'values' must be a list of finite numbers")
    if not all(isinstance(text, str) for text in (record.get(THUMBNAILS) or {}).values()):
        raise ValueError(f"{THUMBNAILS!r} must hold texts")


def logged_outcome(record: JsonObject) -> str:
    """An older line has no outcome, and does not say why a sample is "unscored"."""
    if outcome := record.get("outcome"):
        return outcome
    if record.get("finish_reason") == "failed":
        return "failed"
    if record.get("reward") is None:
        return "unscored"
    return "truncated" if record.get("finish_reason") == "length" else "scored"


def sample_view(record: JsonObject, *, whole: bool) -> dict[str, Any]:
    """Unless `whole`, long texts lose their middles, and those of a long episode lose more."""
    conversations, prompt = record.get("conversations") or [], record.get("prompt") or ""
    share = _LONGEST_CONVERSATION // max(sum(map(len, conversations)), 1)
    texts = _Texts(None if whole else min(max(share, _SHORTEST_CUT_TEXT), LONGEST_TEXT))
    if isinstance(prompt, str):
        prompt = [{"role": "prompt", "content": prompt}]
    reply = [{"role": "response", "content": record.get("response")}]
    outcome = logged_outcome(record)
    return {
        "group": record.get("group"),
        "index": record.get("index"),
        "reward": _number_or_none(record.get("reward")),
        "advantage": _number_or_none(record.get("advantage")),
        "outcome": texts.of(outcome),
        "isTruncated": outcome == "truncated" or record.get("finish_reason") == "length",
        "tokens": record.get("response_tokens"),
        "failure": texts.of(record.get("failure")),
        "task": {
            "prompt": texts.of_messages(_as_given(prompt)),
            "label": texts.of(record.get("label")),
            **({"name": texts.of(record["task"])} if record.get("task") else {}),
        },
        "segments": list(map(texts.of_messages, _after_prompt(conversations or [reply], prompt))),
        **(
            {"values": texts.of_values(record["tokens"], record["values"])}
            if record.get("values")
            else {}
        ),
        "isCut": texts.has_cut,
    }


@dataclass
class _Texts:
    """Makes a text of at most about `limit` characters from any value."""

    limit: int | None
    has_cut: bool = False

    def of(self, value: Any) -> str | None:
        if value is None:
            return None
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if self.limit is None or len(text) <= self.limit:
            return text
        # Half of a secret could not be found after the cut.
        if len(text := masked(text)) <= self.limit:
            return text
        self.has_cut, half = True, self.limit // 2
        gap = f"[… the report leaves out {len(text) - 2 * half:,} characters here …]"
        return f"{text[:half]}\n\n{gap}\n\n{text[-half:]}"

    def of_messages(self, messages: list[JsonObject]) -> list[dict[str, Any]]:
        return [
            {
                "role": self.of(message.get("role")),
                "reasoning": self.of(reasoning_of(message) or None),
                "content": self.of(message.get("content")),
                "calls": [self._of_call(call) for call in _as_list(message.get("tool_calls"))],
                "mark": _mark(message),
            }
            for message in messages
        ]

    def of_values(self, tokens: list[str], values: list[float]) -> list[tuple[str, float | None]]:
        """Pairs each token with its value. A gap has none."""
        if masked(whole := "".join(tokens)) != whole:  # In pieces, a secret would not be found.
            tokens = ["*"] * len(tokens)
        pairs: list[tuple[str, float | None]] = list(zip(tokens, values, strict=True))
        if self.limit is None or len(pairs) <= _MOST_VALUES:
            return pairs
        self.has_cut, half = True, _MOST_VALUES // 2
        gap = f" [… the report leaves out {len(pairs) - 2 * half:,} tokens here …] "
        return [*pairs[:half], (gap, None), *pairs[-half:]]

    def _of_call(self, call: Any) -> str | None:
        match call:
            case {"function": {"name": name, "arguments": arguments}}:
                return f"{self.of(name)}({self.of(arguments) or ''})"
        return self.of(call)


def _is_messages(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(message, dict) for message in value)


def _mark(message: JsonObject) -> str | None:
    """Says what a reader could otherwise take for a sampled turn, or for a good result."""
    if message.get("role") in ("assistant", "response"):
        return "sampled" if message.get("loss", True) else "given"
    if message.get("is_error"):
        return "error"
    content = message.get("content")
    is_result = message.get("role") in ("tool", "ipython") and isinstance(content, str)
    return "error" if is_result and _ERROR_TEXT.match(str(content)) else None


def _as_given(prompt: list[JsonObject]) -> list[JsonObject]:
    """Returns the prompt's messages as a conversation holds them."""
    return [one | {"loss": False} if one.get("role") == "assistant" else one for one in prompt]


def _after_prompt(
    segments: list[list[JsonObject]], prompt: list[JsonObject]
) -> list[list[JsonObject]]:
    """The page shows the prompt once for its group.

    If a segment starts otherwise, all stay whole, or a reader could not tell which had seen it.
    """
    start = [one | {"role": "user"} if one.get("role") == "prompt" else one for one in prompt]
    is_shared = all(messages[: len(start)] == _as_given(start) for messages in segments)
    return [messages[len(start) :] for messages in segments] if is_shared else segments


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _number_or_none(value: float | None) -> float | str | None:
    return None if value is None else number(value)
