"""OpenAI's chat completions: what a request asks for, and the shape of the answer."""

import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_rl.episodes.transcript import EpisodeSetup, Reply
from megatron_rl.errors import InputError
from megatron_rl.rows.messages import Message, read_messages, read_tools
from megatron_rl.rows.template_options import template_options
from megatron_rl.samples import SamplingParams
from megatron_rl.util.text import excerpt

# Each of these is honoured, or says nothing about what is sampled.
_UNDERSTOOD = {
    *("messages", "tools", "max_tokens", "max_completion_tokens", "stop", "stream", "n"),
    *("stream_options", "logprobs", "chat_template_kwargs"),
    *("model", "user", "metadata", "store", "service_tier", "prompt_cache_key"),
}
# With these values, a setting asks for what happens anyway.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "min_p", "top_logprobs"], (0,)),
    "repetition_penalty": (1,),
    "tool_choice": ("auto", "none"),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
}


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    body: Mapping[str, Any]
    messages: list[Message]
    options: dict[str, Any]
    max_tokens: int | None
    stop: tuple[str, ...]

    @classmethod
    def of(cls, body: Any) -> "ChatRequest":
        """Raises InputError for a request that cannot be answered as it stands."""
        if not isinstance(body, dict):
            raise InputError("the request must be a JSON object")
        body = {name: value for name, value in body.items() if value is not None}
        if not (isinstance(messages := body.get("messages"), list) and messages):
            raise InputError("'messages' must be a list of at least one message")
        if body.get("n", 1) != 1:
            raise InputError("'n' must be 1; send the request again for another reply")
        limit = body.get("max_completion_tokens", body.get("max_tokens"))
        if limit is not None and not (type(limit) is int and limit > 0):
            raise InputError(f"'max_tokens' must be 1 or more, not {excerpt(repr(limit), 40)}")
        stop = [stop] if isinstance(stop := body.get("stop", []), str) else stop
        if not (isinstance(stop, list) and all(isinstance(one, str) and one for one in stop)):
            raise InputError("'stop' must be some text, or a list of texts")
        options = template_options({"chat_template_kwargs": body.get("chat_template_kwargs")})
        return cls(
            body=body,
            messages=read_messages(list(map(_with_content, messages))),
            options=options | {"tools": read_tools(body.get("tools", [])) or None},
            max_tokens=limit,
            stop=tuple(one.encode(errors="replace").decode() for one in stop),
        )

    def overruled(self, sampling: SamplingParams) -> list[str]:
        """Returns the names of the settings that the request asks for in vain."""
        neutral = _NEUTRAL | {
            "temperature": (sampling.temperature,),
            "top_p": (sampling.top_p or 1,),
            "top_k": (sampling.top_k,) if sampling.top_k > 0 else (-1, 0),
        }
        others = {name: value for name, value in self.body.items() if name not in _UNDERSTOOD}
        return [name for name, value in others.items() if value not in neutral.get(name, ())]


def completion(
    request: ChatRequest, reply: Reply, setup: EpisodeSetup, number: int
) -> dict[str, Any]:
    message = dict(reply.message)
    if calls := message.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = [call | {"function": _written(call["function"])} for call in calls]
    reason = "length" if reply.is_cut else "tool_calls" if calls else "stop"
    log_probs = _log_probs(reply, setup) if request.body.get("logprobs") else None
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": str(request.body.get("model", "policy")),
        "choices": [
            {"index": 0, "message": message, "finish_reason": reason, "logprobs": log_probs}
        ],
        "usage": {
            "prompt_tokens": reply.context_length,
            "completion_tokens": len(reply.tokens),
            "total_tokens": reply.context_length + len(reply.tokens),
        },
    }


def as_events(request: ChatRequest, whole: Mapping[str, Any]) -> Iterator[str]:
    """A turn is read only once it is whole, so its stream has all of it in one chunk."""
    (choice,) = whole["choices"]
    head = {key: whole[key] for key in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": place} for place, call in enumerate(calls)]
    chunks = [
        head | {"choices": [{"index": 0, "delta": delta, "logprobs": choice["logprobs"]}]},
        head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    options = request.body.get("stream_options")
    if isinstance(options, dict) and options.get("include_usage"):
        chunks.append(head | {"choices": [], "usage": whole["usage"]})
    for data in (*map(json.dumps, chunks), "[DONE]"):
        yield f"data: {data}\n\n"


def _with_content(message: Any) -> Any:
    """A turn may be empty, which an SDK sends back as null."""
    is_empty = isinstance(message, dict) and message.get("content") is None
    return message | {"content": ""} if is_empty and message.get("role") == "assistant" else message


def _written(function: Mapping[str, Any]) -> dict[str, Any]:
    return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _log_probs(reply: Reply, setup: EpisodeSetup) -> dict[str, Any]:
    texts = (setup.codec.decode([token], special_tokens=True) for token in reply.tokens)
    return {
        "content": [
            {"token": text, "logprob": value, "bytes": list(text.encode()), "top_logprobs": []}
            for text, value in zip(texts, reply.log_probs, strict=True)
        ]
    }
