"""Loads expert samples: conversations, of which the assistant's turns are trained on."""

from collections.abc import Callable, Mapping
from typing import Any

from megatron_rl.config import DataConfig
from megatron_rl.data.rows import column_name, is_message
from megatron_rl.data.sources import open_sources
from megatron_rl.errors import InputError
from megatron_rl.hub.codec import Codec
from megatron_rl.hub.limits import LengthLimit
from megatron_rl.samples import Sample, SampleMixin
from megatron_rl.text import excerpt

Messages = list[dict[str, Any]]

_COLUMNS = ("prompt", "question", "instruction", "messages", "conversations")
_PAIRS = (("prompt", "response"), ("prompt", "completion"), ("question", "answer"))
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def load_experts(
    path: str, config: DataConfig, codec: Codec, limit: LengthLimit, note: Callable[[str], None]
) -> list[Sample]:
    experts = []
    for source in open_sources(path, _COLUMNS, note):
        for number, row in source.rows:
            try:
                whole = Sample(prompt=_conversation(row))
                (whole,) = SampleMixin.with_system_prompt([whole], config.system_prompt)
                experts.append(_to_sample(whole.prompt, codec))
                sizes = (len(experts[-1].prompt_tokens), len(experts[-1].response_tokens))
                limit.check(*sizes, mend="shorten or remove this row")
            except InputError as error:
                raise source.refusal(number, error) from None
    if not experts:
        raise InputError(f"{path} has no rows")
    return experts


def _conversation(row: Any) -> Messages:
    if not isinstance(row, Mapping):
        raise InputError(f"a row must be an object with named columns, not {excerpt(row, 60)}")
    row = {column_name(key): value for key, value in row.items() if value is not None}
    messages = _raw_conversation(row)
    if not isinstance(messages, list) or not all(map(is_message, messages)):
        raise InputError("every turn needs a role and content that are text")
    if row.get("system") and isinstance(row["system"], str):
        messages = [{"role": "system", "content": row["system"]}, *messages]
    answers = [message["content"] for message in messages if message["role"] == "assistant"]
    if not answers or not all(answer.strip() for answer in answers):
        raise InputError("an expert row needs an assistant's turn, and none may be empty")
    if messages[0]["role"] == "assistant":
        raise InputError("an expert row needs a prompt before the assistant's first turn")
    return messages


def _raw_conversation(row: Mapping[str, Any]) -> Any:
    if "messages" in row:
        return row["messages"]
    if isinstance(row.get("conversations"), list):
        return [_from_sharegpt(turn) for turn in row["conversations"]]
    if "instruction" in row and "output" in row:  # Alpaca
        history = row.get("history") or []
        if not (
            isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history)
        ):
            raise InputError("'history' must be a list of [question, answer]")
        ask = "\n\n".join(str(part) for part in (row["instruction"], row.get("input")) if part)
        return [turn for pair in (*history, (ask, row["output"])) for turn in _exchange(*pair)]
    for ask, answer in _PAIRS:
        if ask in row and answer in row:
            return _exchange(row[ask], row[answer])
    pairs = ", ".join(" + ".join(pair) for pair in _PAIRS)
    raise InputError(
        f"no expert columns among {excerpt(list(row))}; expected {pairs}, instruction + output, "
        "messages or conversations"
    )


def _from_sharegpt(turn: Any) -> Any:
    if not (isinstance(turn, Mapping) and isinstance(turn.get("from"), str)):
        return turn
    return {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn.get("value")}


def _exchange(ask: Any, answer: Any) -> list[Any]:
    def turns(role: str, value: Any) -> list[Any]:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        content = str(value) if is_number else value
        return value if isinstance(value, list) else [{"role": role, "content": content}]

    return turns("user", ask) + turns("assistant", answer)


def _to_sample(messages: Any, codec: Codec) -> Sample:
    tokens, mask = codec.encode_conversation(messages)
    first, end = mask.index(1), len(mask) - mask[::-1].index(1)
    codec.source.check_tokens(tokens[:first], "the prompt")
    return Sample(
        prompt=messages,
        prompt_tokens=tokens[:first],
        response_tokens=tokens[first:end],
        loss_mask=mask[first:end],
    )
