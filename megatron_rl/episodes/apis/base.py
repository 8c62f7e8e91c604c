"""What a request asks for in any protocol, and what each protocol has to provide."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from megatron_rl.episodes.transcript import Reply, TurnSettings
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.rows.image_marks import with_marks
from megatron_rl.rows.images import Image, read_image
from megatron_rl.rows.messages import IMAGE_PARTS, Message, read_messages, read_tools, tool_names
from megatron_rl.rows.template_options import template_options
from megatron_rl.samples import SamplingParams
from megatron_rl.util.text import excerpt

Json = dict[str, Any]

MODEL = "policy"
FULL_CONTEXT = "context_length_exceeded"
PREFILL = "a reply cannot be prefilled; end the messages with the user's"

# Each of these is honoured, or says nothing about what is sampled.
_UNDERSTOOD = {
    *("tools", "tool_choice", "stream", "stream_options", "chat_template_kwargs"),
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_control"),
}
# With these values, a setting asks for what happens anyway.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "min_p", "top_logprobs"], (0,)),
    **dict.fromkeys(["text", "reasoning"], ({}, {"format": {"type": "text"}})),
    "repetition_penalty": (1,),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "truncation": ("disabled",),
}


@dataclass(frozen=True, kw_only=True)
class TurnRequest:
    body: Mapping[str, Any]
    messages: list[Message]
    images: Sequence[Image]  # Those whose marks the messages have.
    options: dict[str, Any]  # For the chat template.
    settings: TurnSettings
    has_schema: bool
    others: Mapping[str, Any]  # What else the body asks for.

    @classmethod
    def of(
        cls,
        body: Json,
        understood: Iterable[str],
        *,
        messages: list[Any],
        tools: Any,
        tool_choice: Any,
        max_tokens: Any,
        stop: Any = (),
        output_format: Any = None,
    ) -> "TurnRequest":
        """The named arguments are as in OpenAI's chat completions."""
        if max_tokens is not None and not (type(max_tokens) is int and max_tokens > 0):
            raise InputError(f"the most tokens must be 1 or more, not {quoted(max_tokens)}")
        stop = [stop] if isinstance(stop, str) else stop
        if not (isinstance(stop, list | tuple) and all(isinstance(s, str) and s for s in stop)):
            raise InputError("the stop strings must be some text, or a list of texts")
        if body.get("continue_final_message") or body.get("add_generation_prompt") is False:
            raise InputError(PREFILL)
        options = template_options({"chat_template_kwargs": body.get("chat_template_kwargs")})
        tools, known = read_tools(tools), {*_UNDERSTOOD, *understood}
        settings = TurnSettings(
            max_tokens=max_tokens,
            stop=tuple(one.encode(errors="replace").decode() for one in stop),
            may_call=tool_choice != "none",
            must_call=_forced(tool_choice, tool_names(tools)),
        )
        schema = _schema_in(output_format)
        known |= {"response_format", "text", "output_config", "output_format"} if schema else set()
        marked, images = with_marks(read_messages(messages), read_image)
        return cls(
            body=body,
            messages=_showing(schema, marked),
            images=images,
            has_schema=bool(schema),
            options=options | {"tools": tools or None},
            settings=settings,
            others={name: value for name, value in body.items() if name not in known},
        )

    @property
    def model(self) -> str:
        return str(self.body.get("model", MODEL))

    def overruled(self, sampling: SamplingParams) -> Json:
        """Returns the settings that the request asks for in vain."""
        neutral = _NEUTRAL | {
            "temperature": (sampling.temperature,),
            "top_p": (sampling.top_p or 1,),
            "top_k": (sampling.top_k,) if sampling.top_k > 0 else (-1, 0),
        }
        return {name: one for name, one in self.others.items() if one not in neutral.get(name, ())}


class Api(Protocol):
    """Each episode has its own instance."""

    def read(self, body: Json) -> TurnRequest:
        """Raises InputError for a request that cannot be answered as it stands."""

    def answer(self, request: TurnRequest, reply: Reply, codec: Codec) -> Json: ...

    def events(self, request: TurnRequest, answer: Json) -> Iterator[str]:
        """A turn is read only once it is whole, so each of its parts comes in one piece."""

    def error(self, message: str, code: str | None) -> Json: ...


class StoredHistories:
    """What each answer ended, for a request that names its id and sends only what is new."""

    def __init__(self) -> None:
        self._histories: dict[str, list[Json]] = {}
        self._distinct: dict[str, Json] = {}  # Most requests repeat all that came before.

    def add(self, name: str, items: Iterable[Json]) -> None:
        self._histories[name] = [self._distinct.setdefault(json.dumps(one), one) for one in items]

    def get(self, name: Any) -> list[Json]:
        if not (isinstance(name, str) and name in self._histories):
            raise InputError(f"this episode has had nothing with the id {quoted(name)}")
        return self._histories[name]


def _schema_in(output_format: Any) -> Any:
    """Chat completions nest it one level deeper than the other APIs do."""
    if not (isinstance(output_format, dict) and output_format.get("type") == "json_schema"):
        return None
    (holder,) = objects([output_format.get("json_schema", output_format)], "json_schema")
    return holder.get("schema")


def _showing(schema: Any, messages: list[Message]) -> list[Message]:
    """In the first message, it stays where it is as the history grows."""
    if not schema:
        return messages
    first, *rest = messages
    asked = f"Answer in JSON, with this schema: {json.dumps(schema, ensure_ascii=False)}"
    return [first | {"content": f"{first['content']}\n\n{asked}"}, *rest]


def _forced(choice: Any, names: list[str]) -> tuple[str, ...]:
    if choice in ("auto", "none"):
        return ()
    if choice == "required":
        if not names:
            raise InputError("'tool_choice' requires a call, but the request has no tools")
        return tuple(names)
    function = choice.get("function", choice) if isinstance(choice, dict) else None
    if not (isinstance(function, dict) and "name" in function):
        raise InputError(
            f"'tool_choice' may allow, forbid, require or name a call, not {quoted(choice)}"
        )
    if function["name"] not in names:
        raise InputError(f"'tool_choice' names {quoted(function['name'])}, which is not in 'tools'")
    return (function["name"],)


def quoted(value: Any) -> str:
    return excerpt(repr(value), 60)


def objects(value: Any, name: str) -> list[Json]:
    """Returns them without their nulls, with which SDKs fill in what is not set."""
    if not (isinstance(value, list) and all(isinstance(one, dict) for one in value)):
        raise InputError(f"{name!r} must be a list of objects, not {quoted(value)}")
    return [{key: item for key, item in one.items() if item is not None} for one in value]


def text_of(content: Any, *kinds: str) -> str:
    """Takes text, or a list of parts whose types must be among these."""
    if isinstance(content, str):
        return content
    parts = objects(content, "content")
    for part in parts:
        if part.get("type") not in kinds or not isinstance(part.get("text"), str):
            raise InputError(f"the model takes only text and images, and not {quoted(part)}")
    return "\n".join(part["text"] for part in parts)


def content_of(content: Any, *kinds: str) -> str | list[Json]:
    """Like `text_of`, but keeps the parts if any is an image."""
    parts = [] if isinstance(content, str) else objects(content, "content")
    if not any(part.get("type") in IMAGE_PARTS for part in parts):
        return text_of(content, *kinds)
    return [
        one if one.get("type") in IMAGE_PARTS else {"type": "text", "text": text_of([one], *kinds)}
        for one in parts
    ]


def function_tool(tool: Json, schema_key: str, kind: str) -> Json:
    """Returns it in the form of chat completions. `kind` is the protocol's word for a function."""
    if tool.get("type", kind) != kind or "name" not in tool:
        raise InputError(f"a tool must be the agent's own function, and not {quoted(tool)}")
    function = {key: tool[key] for key in ("name", "description") if key in tool}
    schema = tool.get(schema_key, {"type": "object", "properties": {}})
    return {"type": "function", "function": function | {"parameters": schema}}


def written_arguments(call: Mapping[str, Any]) -> str:
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def token_log_probs(reply: Reply, codec: Codec) -> list[Json]:
    texts = (codec.decode([token], special_tokens=True) for token in reply.tokens)
    return [
        {"token": text, "logprob": value, "bytes": list(text.encode()), "top_logprobs": []}
        for text, value in zip(texts, reply.log_probs, strict=True)
    ]


def openai_error(message: str, code: str | None) -> Json:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return {"error": error}


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def model_list(context: int | None) -> Json:
    """Has OpenAI's fields, vLLM's and Anthropic's."""
    model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "megatron_rl"}
    model |= {"type": "model", "display_name": MODEL, "created_at": "1970-01-01T00:00:00Z"}
    model |= {"lifecycle": "active", "max_model_len": context, "max_input_tokens": context}
    page = {"has_more": False, "first_id": MODEL, "last_id": MODEL}
    return {"object": "list", "data": [model], **page}
