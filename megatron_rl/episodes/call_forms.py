"""How each family writes a turn, as response templates for transformers' `parse_response`."""

from typing import Any

# All that a prompt can have written of the turn is the tag that opens its thinking.
_ANCHOR = r"(?=<think>\s*\Z)|(?<!<think>\s*)\Z"
_TEXT = {"content": "text", "repeats": True, "join": ""}
_THINKING = {"open": "<think>", "close": "</think>", **_TEXT}
_NAMED_CALL = {"function": {"name": "{name}", "arguments": "{content}"}}
# Llama 3 may write a call without a tag, and an answer in JSON may have a "name" too.
_BARE_CALL = r'\{\s*"(?:name|type)"[\s\S]*"(?:parameters|arguments)"'


def _form(calls: dict[str, Any], **fields: Any) -> dict[str, Any]:
    fields = {"reasoning_content": _THINKING, "content": _TEXT} | fields
    calls = {"repeats": True, "content": "json", "transform": _NAMED_CALL} | calls
    return {"start_anchor_pattern": _ANCHOR, "fields": fields | {"tool_calls": calls}}


def _tagged(opening: str, argument: str) -> dict[str, Any]:
    """Each value is text between tags, which the tool's schema then gives its type."""
    tags = {"tag_pattern": argument, "value_parser": {"name": "text", "args": {"strip": False}}}
    calls = {"open_pattern": opening, "close": "</tool_call>", "content": "xml-inline"}
    return _form(calls | {"content_args": tags})


RESPONSE_TEMPLATES = {
    "hermes": _form(
        {"open": "<tool_call>", "close": "</tool_call>", "transform": {"function": "{content}"}}
    ),
    "qwen3_coder": _tagged(
        r"<tool_call>\s*(?:<function=(?P<name>[^>\n]+)>)?",
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "glm": _tagged(
        r"<tool_call>\s*(?P<name>[^\s<]+)?",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "llama3": _form(
        {
            "open_pattern": rf"<\|python_tag\|>|\A\s*(?={_BARE_CALL})",
            "transform": {
                "function": {"name": "{content.name}", "arguments": "{content.parameters}"}
            },
        }
    ),
    "gpt-oss": _form(
        {
            "open_pattern": r"to=(?:functions\.)?(?P<name>[^\s<]+).*?<\|message\|>",
            "close": "<|call|>",
        },
        reasoning_content={"open": "<|channel|>analysis<|message|>", "close": "<|end|>", **_TEXT},
        content={
            "open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>",
            "close": "<|end|>",
            **_TEXT,
        },
    ),
}
