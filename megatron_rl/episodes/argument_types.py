"""Gives a call's arguments the types that the tool's JSON schema declares."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from megatron_rl.episodes.scanner import Scanner, Unreadable, whole
from megatron_rl.util.text import excerpt

Schemas = Sequence[Mapping[str, Any]]

# Some data sets' schemas have Python's names for the types.
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["string", "str"], (str,)),
    **dict.fromkeys(["integer", "int"], (int,)),
    **dict.fromkeys(["number", "float"], (int, float)),
    **dict.fromkeys(["boolean", "bool"], (bool,)),
    **dict.fromkeys(["array", "list"], (list,)),
    **dict.fromkeys(["object", "dict"], (dict,)),
    "null": (type(None),),
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class Untyped(str):
    """An argument between tags, where nothing tells the number 2 from the text "2"."""


class ToolParameters:
    """One tool's. Only types and `enum` are checked: the tool itself reports what is missing."""

    def __init__(self, name: str, tools: Schemas) -> None:
        functions = (_part(tool, "function", Mapping) or tool for tool in tools)
        function = next((one for one in functions if one.get("name") == name), {})
        self._root = _part(function, "parameters", Mapping)

    @property
    def names(self) -> list[str]:
        return list(_part(self._root, "properties", Mapping))

    def typed(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A value that had a type of its own stays as it is if no reading of it fits."""
        return {key: self._typed(key, value) for key, value in arguments.items()}

    def misfit(self, arguments: Mapping[str, Any]) -> str | None:
        for key, value in arguments.items():
            if not self._fits(value, _member(self._root, key)):
                text = excerpt(json.dumps(value, ensure_ascii=False), 60)
                return f'{text} is not a value that the schema allows for "{excerpt(key, 60)}"'
        return None

    def _typed(self, key: str, value: Any) -> Any:
        schema, is_untyped = _member(self._root, key), isinstance(value, Untyped)
        value = str(value) if is_untyped else value
        fits = self._fits(value, schema)
        if fits and not is_untyped:
            return value
        for reading in _readings(value):
            if self._fits(reading, schema) and (not fits or _is_written_as(reading, value)):
                return reading
        if is_untyped and not fits:
            raise Unreadable(self.misfit({key: value}))
        return value

    def _fits(self, value: Any, schema: Any, references: tuple[str, ...] = ()) -> bool:
        """`references` have been followed for this value already."""
        if not isinstance(schema, Mapping):
            return schema is not False
        if value is None and schema.get("nullable"):
            return True
        needed = list(_part(schema, "allOf", list))
        if isinstance(reference := schema.get("$ref"), str):
            if reference in references:
                return False
            needed, references = [*needed, self._referred(reference)], (*references, reference)
        choices = [*_part(schema, "anyOf", list), *_part(schema, "oneOf", list)] or [True]
        return (
            _has_type(value, schema)
            and _is_listed(value, schema)
            and all(self._fits(value, one, references) for one in needed)
            and any(self._fits(value, one, references) for one in choices)
            and all(self._fits(*pair) for pair in _contents(value, schema))
        )

    def _referred(self, reference: str) -> Any:
        """A schema in another document is never fetched, and allows any value."""
        document, *steps = reference.split("/")
        schema = self._root if document == "#" else {}
        for step in steps:
            schema = _part(schema, step.replace("~1", "/").replace("~0", "~"), Mapping)
        return schema


def _part(schema: Mapping[str, Any], key: str, kind: type) -> Any:
    """A row's or an agent's schema may be malformed, and such a part of it then says nothing."""
    return schema[key] if isinstance(schema.get(key), kind) else [] if kind is list else {}


def _member(schema: Mapping[str, Any], key: str) -> Any:
    return _part(schema, "properties", Mapping).get(key, schema.get("additionalProperties"))


def _contents(value: Any, schema: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return [(item, _member(schema, key)) for key, item in value.items()]
    if isinstance(value, list):
        firsts = dict(enumerate(_part(schema, "prefixItems", list)))
        return [(item, firsts.get(n, schema.get("items"))) for n, item in enumerate(value)]
    return []


def _has_type(value: Any, schema: Mapping[str, Any]) -> bool:
    names = _part(schema, "type", list) or [schema.get("type")]
    allowed = (_TYPES.get(str(name).partition(",")[0].lower()) for name in names)
    return any(types is None or type(value) in types for types in allowed)


def _is_listed(value: Any, schema: Mapping[str, Any]) -> bool:
    listed = [schema["const"]] if "const" in schema else _part(schema, "enum", list) or [value]
    return any(one == value and isinstance(one, bool) == isinstance(value, bool) for one in listed)


def _readings(value: Any) -> Iterator[Any]:
    if isinstance(text := value, str):
        with suppress(ValueError, RecursionError):
            yield (value := whole(text, Scanner.literal))
        if (word := text.strip().lower()) in _BOOLEANS:
            yield _BOOLEANS[word]
    if isinstance(value, float) and value.is_integer():
        yield int(value)


def _is_written_as(reading: Any, text: str) -> bool:
    """Where the schema allows text too, `1.10` stays text, since no template writes 1.1 so."""
    if isinstance(reading, list | dict):
        return True
    return not isinstance(reading, str) and text in (json.dumps(reading), str(reading))
