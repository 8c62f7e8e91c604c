"""OpenAI's Responses API, in which a turn is several items: its thinking, its words, its calls."""

import time
from collections.abc import Iterator
from typing import Any

from megatron_rl.episodes.apis.base import (
    Json,
    StoredHistories,
    TurnRequest,
    content_of,
    function_tool,
    named_event,
    objects,
    openai_error,
    quoted,
    text_of,
    token_log_probs,
    written_arguments,
)
from megatron_rl.episodes.transcript import Reply
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.rows.messages import Message

_TEXTS = ("input_text", "output_text", "text")
_ON_THE_SERVER = ("conversation", "prompt", "background")


class Responses:
    def error(self, message: str, code: str | None) -> Json:
        return openai_error(message, code)

    def __init__(self) -> None:
        self._responses, self._outputs = StoredHistories(), StoredHistories()

    def read(self, body: Json) -> TurnRequest:
        for name in filter(body.get, _ON_THE_SERVER):
            raise InputError(f"{name!r} is not served; send 'input', or a 'previous_response_id'")
        if not (items := self._items(body)):
            raise InputError("'input' must be text, or a list of at least one item")
        if instructions := body.get("instructions"):
            items.insert(0, {"role": "system", "content": instructions})
        tools = objects(body.get("tools", []), "tools")
        (text,) = objects([body.get("text", {})], "text")
        return TurnRequest.of(
            body,
            ("input", "instructions", "previous_response_id", "max_output_tokens", "include"),
            messages=_messages(items),
            tools=[function_tool(tool, "parameters", "function") for tool in tools],
            tool_choice=body.get("tool_choice", "auto"),
            max_tokens=body.get("max_output_tokens"),
            output_format=text.get("format"),
        )

    def answer(self, request: TurnRequest, reply: Reply, codec: Codec) -> Json:
        body, name = request.body, f"resp_{reply.number}"
        has_log_probs = "message.output_text.logprobs" in str(body.get("include"))
        output = list(_output(reply, token_log_probs(reply, codec) if has_log_probs else []))
        self._responses.add(name, [*self._items(body), *output])
        for item in output:
            self._outputs.add(item["id"], [item])
        return {
            "id": name,
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model,
            "status": "incomplete" if reply.is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut else None,
            "error": None,
            "output": output,
            "tools": body.get("tools", []),
            "tool_choice": body.get("tool_choice", "auto"),
            "parallel_tool_calls": True,
            **{key: body.get(key) for key in ("instructions", "previous_response_id", "metadata")},
            "usage": {
                "input_tokens": reply.context_length,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": len(reply.tokens),
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.context_length + len(reply.tokens),
            },
        }

    def events(self, request: TurnRequest, answer: Json) -> Iterator[str]:
        begun = answer | {"status": "in_progress", "output": []}
        begun |= dict.fromkeys(["usage", "incomplete_details"])
        events: list[tuple[str, Json]] = [
            (kind, {"response": begun}) for kind in ("created", "in_progress")
        ]
        for place, item in enumerate(answer["output"]):
            events += [(kind, own | {"output_index": place}) for kind, own in _item_events(item)]
        for number, (kind, own) in enumerate([*events, (answer["status"], {"response": answer})]):
            yield named_event(f"response.{kind}", sequence_number=number, **own)

    def _items(self, body: Any) -> list[Json]:
        given = body.get("input", [])
        items = objects(
            [{"role": "user", "content": given}] if type(given) is str else given, "input"
        )
        earlier = body.get("previous_response_id")
        return [
            self._outputs.get(item.get("id"))[0] if _kind(item) == "item_reference" else item
            for item in (*([] if earlier is None else self._responses.get(earlier)), *items)
        ]


def _kind(item: Json) -> Any:
    return item.get("type", "message" if "role" in item else "item_reference")


def _messages(items: list[Json]) -> list[Message]:
    """An assistant's neighbouring items are one turn, until its thinking or its words repeat."""
    messages: list[Message] = []
    for message in map(_message, items):
        last = messages[-1] if messages else {}
        is_same_speaker = last.get("role") == message["role"] == "assistant"
        if not is_same_speaker or (last.keys() & message.keys()) - {"role", "tool_calls"}:
            messages.append(message)
        elif "tool_calls" in last.keys() & message.keys():
            last["tool_calls"] += message["tool_calls"]
        else:
            last |= message
    return [{"content": ""} | message for message in messages]


def _message(item: Json) -> Message:
    match _kind(item):
        case "message":
            return {"role": item.get("role"), "content": content_of(item.get("content"), *_TEXTS)}
        case "reasoning":
            parts = item.get("content") or item.get("summary", [])
            thought = text_of(parts, "reasoning_text", "summary_text")
            return {"role": "assistant"} | ({"reasoning_content": thought} if thought else {})
        case "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            text = content_of(item.get("output", ""), *_TEXTS)
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": text}
    raise InputError(f"only messages, reasoning and functions are served, not {quoted(item)}")


def _output(reply: Reply, log_probs: list[Json]) -> Iterator[Json]:
    message, calls = reply.message, reply.message.get("tool_calls", [])
    if thought := message.get("reasoning_content"):
        part = {"type": "reasoning_text", "text": thought}
        yield {"id": f"rs_{reply.number}", "type": "reasoning", "summary": [], "content": [part]}
    if message["content"] or not calls:
        part = {"type": "output_text", "text": message["content"], "annotations": []}
        yield {
            "id": f"msg_{reply.number}",
            "type": "message",
            "role": "assistant",
            "status": "incomplete" if reply.is_cut else "completed",
            "content": [part | {"logprobs": log_probs}],
        }
    for place, call in enumerate(calls):
        yield {
            "id": f"fc_{reply.number}_{place}",
            "type": "function_call",
            "status": "completed",
            "call_id": call["id"],
            "name": call["function"]["name"],
            "arguments": written_arguments(call),
        }


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    where: Json = {"item_id": item["id"]}
    is_call = item["type"] == "function_call"
    empty: Json = {"arguments": ""} if is_call else {"content": []}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if is_call:
        yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
        done = {key: item[key] for key in ("name", "arguments")}
        yield "function_call_arguments.done", where | done
    else:
        (part,), where = item["content"], where | {"content_index": 0}
        log_probs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
        begun = part | {"text": ""} | {key: [] for key in log_probs}
        yield "content_part.added", where | {"part": begun}
        yield f"{part['type']}.delta", where | log_probs | {"delta": part["text"]}
        yield f"{part['type']}.done", where | log_probs | {"text": part["text"]}
        yield "content_part.done", where | {"part": part}
    yield "output_item.done", {"item": item}
