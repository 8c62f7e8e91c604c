"""Anthropic's Messages API, in which a message is a list of blocks."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from megatron_rl.episodes.apis.base import (
    FULL_CONTEXT,
    PREFILL,
    Json,
    StoredHistories,
    TurnRequest,
    content_of,
    function_tool,
    named_event,
    objects,
    text_of,
)
from megatron_rl.episodes.transcript import Reply
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.rows.messages import Message

_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_SIGNATURE = "unsigned"  # SDKs send back only the thinking that has one.


class AnthropicMessages:
    def __init__(self) -> None:
        self._threads = StoredHistories()  # Each starts with its system prompt and its tools.

    def read(self, body: Json) -> TurnRequest:
        (thread,) = objects([body.get("thread", {})], "thread")
        if thread.get("type") == "continue":
            start, *earlier = self._threads.get(thread.get("previous_message_id"))
            body = start | body | {"messages": earlier + objects(body.get("messages"), "messages")}
        if not (given := objects(body.get("messages"), "messages")):
            raise InputError("'messages' must be a list of at least one message")
        if given[-1].get("role") == "assistant":
            raise InputError(PREFILL)
        if system := body.get("system"):
            given.insert(0, {"role": "system", "content": system})
        (choice,) = objects([body.get("tool_choice", {"type": "auto"})], "tool_choice")
        tools = objects(body.get("tools", []), "tools")
        (output,) = objects([body.get("output_config", {})], "output_config")
        request = TurnRequest.of(
            body,
            ("messages", "system", "max_tokens", "stop_sequences", "thread"),
            messages=list(_messages(given)),
            tools=[function_tool(tool, "input_schema", "custom") for tool in tools],
            tool_choice=_CHOICES.get(str(choice.get("type")), choice),
            max_tokens=body.get("max_tokens"),
            stop=body.get("stop_sequences", []),
            output_format=output.get("format", body.get("output_format")),
        )
        one_call = {"disable_parallel_tool_use": True}
        is_asked = one_call.items() <= choice.items()
        return replace(request, others={**request.others, **one_call}) if is_asked else request

    def answer(self, request: TurnRequest, reply: Reply, codec: Codec) -> Json:
        message, calls = reply.message, reply.message.get("tool_calls", [])
        blocks: list[Json] = []
        if thought := message.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": thought, "signature": _SIGNATURE})
        if message["content"] or not calls:
            blocks.append({"type": "text", "text": message["content"]})
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        reason = "tool_use" if calls else "stop_sequence" if reply.stop else "end_turn"
        body, own_id = request.body, f"msg_{reply.number}"
        if "thread" in body:
            start = {key: body[key] for key in ("system", "tools") if key in body}
            turn = {"role": "assistant", "content": blocks}
            self._threads.add(own_id, [start, *body["messages"], turn])
        return {
            "id": own_id,
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": blocks,
            "stop_reason": "max_tokens" if reply.is_cut else reason,
            "stop_sequence": None if calls else reply.stop,
            "usage": {"input_tokens": reply.context_length, "output_tokens": len(reply.tokens)},
        }

    def events(self, request: TurnRequest, answer: Json) -> Iterator[str]:
        ending = {key: answer[key] for key in ("stop_reason", "stop_sequence")}
        begun = {"content": [], "usage": answer["usage"] | {"output_tokens": 0}}
        yield named_event("message_start", message=answer | begun | dict.fromkeys(ending))
        for place, block in enumerate(answer["content"]):
            empty, deltas = _streamed(block)
            yield named_event("content_block_start", index=place, content_block=block | empty)
            yield from (named_event("content_block_delta", index=place, delta=d) for d in deltas)
            yield named_event("content_block_stop", index=place)
        yield named_event("message_delta", delta=ending, usage=answer["usage"])
        yield named_event("message_stop")

    def error(self, message: str, code: str | None) -> Json:
        """SDKs know a full context by Anthropic's opening words."""
        message = f"prompt is too long. {message}" if code == FULL_CONTEXT else message
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def _messages(given: list[Json]) -> Iterator[Message]:
    """Neighbouring messages of one role are one turn, and each of its results is a message."""
    for role, run in groupby(given, lambda message: message.get("role")):
        blocks = [block for message in run for block in _blocks(message.get("content"))]
        if role == "assistant":
            yield _assistants_turn(blocks)
            continue
        for are_results, own in groupby(blocks, lambda block: block.get("type") == "tool_result"):
            if are_results:
                yield from map(_result, own)
            else:
                yield {"role": role, "content": content_of(list(own), "text")}


def _blocks(content: Any) -> list[Json]:
    if isinstance(content, str) or content == []:
        return [{"type": "text", "text": content or ""}]
    return objects(content, "content")


def _assistants_turn(blocks: list[Json]) -> Message:
    words, thoughts, calls = [], [], []
    for block in blocks:
        if block.get("type") == "thinking":
            thoughts.append({"type": "text", "text": block.get("thinking")})
        elif block.get("type") == "tool_use":
            function = {"name": block.get("name"), "arguments": block.get("input")}
            calls.append({"id": block.get("id"), "type": "function", "function": function})
        else:
            words.append(block)
    parts = {"reasoning_content": text_of(thoughts, "text"), "tool_calls": calls}
    turn = {"role": "assistant", "content": text_of(words, "text")}
    return turn | {key: part for key, part in parts.items() if part}


def _result(block: Json) -> Message:
    text = content_of(block.get("content", ""), "text")
    message = {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
    return message | {"is_error": True} if block.get("is_error") else message


def _streamed(block: Json) -> tuple[Json, list[Json]]:
    """Returns what the block starts with, and the deltas that fill it in."""
    if block["type"] == "tool_use":
        text = json.dumps(block["input"], ensure_ascii=False)
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": text}]
    keys = [key for key in block if key != "type"]
    return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]
