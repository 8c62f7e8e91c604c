"""Reads the columns that are a row's arguments to the chat template."""

from collections.abc import Mapping
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rows.columns import Columns, looks_nested, read_nested
from megatron_rl.rows.messages import read_tools
from megatron_rl.util.text import excerpt

# A table's cells are text, and pandas writes a column that has gaps as floats.
_SWITCH = {
    **dict.fromkeys(["true", "yes", "1", "1.0"], True),
    **dict.fromkeys(["false", "no", "0", "0.0"], False),
    **dict.fromkeys(["", "none", "null", "nan"]),
}
# These would have the row choose the template's code, or what kind of result rendering gives.
_RESERVED_OPTIONS = frozenset(
    [
        "chat_template",
        "conversation",
        "messages",
        "tools",
        "tokenize",
        "add_generation_prompt",
        "continue_final_message",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
    ]
)


def template_options(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns TRL's `chat_template_kwargs`, with verl's `enable_thinking` and any `tools`."""
    columns = Columns.of(row)
    value = columns.value(row, "chat_template_kwargs") or {}
    options = read_nested(value) if isinstance(value, str) else value
    if not isinstance(options, Mapping):
        raise InputError(f"'chat_template_kwargs' must be an object, not {excerpt(value, 60)}")
    options = {name: value for name, value in options.items() if value is not None}
    for name in sorted(_RESERVED_OPTIONS & options.keys()):
        raise InputError(f"a row's 'chat_template_kwargs' may not set {name!r}")
    thinks = _read_switch(columns.value(row, "enable_thinking"))
    if thinks is not None and options.setdefault("enable_thinking", thinks) != thinks:
        raise InputError("'enable_thinking' and 'chat_template_kwargs' disagree; remove one")
    tools = columns.value(row, "tools")
    if functions := _read_functions(columns.value(row, "functions")):
        if tools and read_tools(tools) != functions:
            raise InputError("'functions' and 'tools' disagree; remove one")
        tools = functions
    if tools or tools == []:
        # None takes the place of the run's tools. For [], some templates announce tools.
        options["tools"] = read_tools(tools) or None
    return options


def _read_functions(value: Any) -> list[dict[str, Any]]:
    """OpenAI's older name for `tools`. A column of anything but schemas is an ordinary one."""
    value = read_nested(value) if isinstance(value, str) and looks_nested(value) else value
    items = value if isinstance(value, list) else [value]
    keys = {key for item in items if isinstance(item, Mapping) for key in item}
    return read_tools(items) if keys & {"function", "parameters", "description"} else []


def _read_switch(value: Any) -> bool | None:
    if (word := str(value).strip().lower()) not in _SWITCH:
        raise InputError(f"'enable_thinking' must be true or false, not {excerpt(repr(value), 60)}")
    return _SWITCH[word]
