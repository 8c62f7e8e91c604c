"""OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

from megatron_rl.episodes.apis.base import (
    PREFILL,
    Json,
    TurnRequest,
    openai_error,
    token_log_probs,
    written_arguments,
)
from megatron_rl.episodes.transcript import Reply
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec


class ChatCompletions:
    def error(self, message: str, code: str | None) -> Json:
        return openai_error(message, code)

    def read(self, body: Json) -> TurnRequest:
        if not (isinstance(messages := body.get("messages"), list) and messages):
            raise InputError("'messages' must be a list of at least one message")
        if body.get("n", 1) != 1:
            raise InputError("'n' must be 1; send the request again for another reply")
        if "functions" in body:
            raise InputError("'functions' is not served; send them as 'tools'")
        if isinstance(messages[-1], dict) and messages[-1].get("prefix"):
            raise InputError(PREFILL)
        return TurnRequest.of(
            body,
            ("messages", "max_tokens", "max_completion_tokens", "stop", "n", "logprobs"),
            messages=list(map(_with_content, messages)),
            tools=body.get("tools", []),
            tool_choice=body.get("tool_choice", "auto"),
            max_tokens=body.get("max_completion_tokens", body.get("max_tokens")),
            stop=body.get("stop", []),
            output_format=body.get("response_format"),
        )

    def answer(self, request: TurnRequest, reply: Reply, codec: Codec) -> Json:
        message = dict(reply.message)
        if calls := message.get("tool_calls"):
            message["content"] = message["content"] or None
            message["tool_calls"] = list(map(_written, calls))
        reason = "length" if reply.is_cut else "tool_calls" if calls else "stop"
        choice = {"index": 0, "message": message, "finish_reason": reason, "logprobs": None}
        if request.body.get("logprobs"):
            choice["logprobs"] = {"content": token_log_probs(reply, codec)}
        return {
            "id": f"chatcmpl-{reply.number}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request.model,
            "choices": [choice],
            "usage": {
                "prompt_tokens": reply.context_length,
                "completion_tokens": len(reply.tokens),
                "total_tokens": reply.context_length + len(reply.tokens),
            },
        }

    def events(self, request: TurnRequest, answer: Json) -> Iterator[str]:
        (choice,) = answer["choices"]
        head = {key: answer[key] for key in ("id", "created", "model")}
        head["object"] = "chat.completion.chunk"
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": place} for place, call in enumerate(calls)]
        parts = (
            {"delta": delta, "logprobs": choice["logprobs"]},
            {"delta": {}, "finish_reason": choice["finish_reason"]},
        )
        chunks = [head | {"choices": [{"index": 0, **part}]} for part in parts]
        options = request.body.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            chunks.append(head | {"choices": [], "usage": answer["usage"]})
        for data in (*map(json.dumps, chunks), "[DONE]"):
            yield f"data: {data}\n\n"


def _with_content(message: Any) -> Any:
    """A turn may be empty, which an SDK sends back as null."""
    is_empty = isinstance(message, dict) and message.get("content") is None
    return message | {"content": ""} if is_empty and message.get("role") == "assistant" else message


def _written(call: Mapping[str, Any]) -> Json:
    return {**call, "function": call["function"] | {"arguments": written_arguments(call)}}
