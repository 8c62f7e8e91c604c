"""--prompt-template, which builds a prompt from a row's columns."""

from collections.abc import Mapping
from string import Formatter
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rows.columns import Columns, as_text
from megatron_rl.rows.messages import holds_messages
from megatron_rl.util.text import excerpt

_BRACES = "write a column as {name}, and double a brace that is text, as in \\boxed{{}}"


class PromptTemplate:
    def __init__(self, text: str) -> None:
        try:
            self._parts = list(Formatter().parse(text))
        except ValueError as error:
            raise InputError(f"--prompt-template is not valid ({error}); {_BRACES}") from None
        self.columns = tuple(name for _, name, _, _ in self._parts if name is not None)
        has_format = any(spec or conversion for _, _, spec, conversion in self._parts)
        if has_format or not self.columns or not all(self.columns):
            raise InputError(f"--prompt-template must name one column or more; {_BRACES}")

    def fits(self, columns: Columns) -> bool:
        return len(columns.find(self.columns)) == len(self.columns)

    def fill(self, row: Mapping[str, Any], columns: Columns) -> str:
        texts = {name: _column_text(row, columns, name) for name in self.columns}
        if not any(map(str.strip, texts.values())):
            raise InputError("every column that --prompt-template names is empty")
        return "".join(text + texts.get(name or "", "") for text, name, _, _ in self._parts)


def _column_text(row: Mapping[str, Any], columns: Columns, name: str) -> str:
    if not columns.find((name,)):
        raise InputError(
            f"no column {name!r} (--prompt-template) among {excerpt(list(row), 200)}; {_BRACES}"
        )
    value = columns.value(row, name)
    first = value[0] if isinstance(value, list) and value else None
    if (isinstance(first, dict) and "role" in first) or (
        isinstance(value, str) and holds_messages(value)
    ):
        raise InputError(f"{name!r} holds messages, and --prompt-template takes text")
    return "" if value is None else as_text(value)
