"""Reads --config, and refuses what YAML would read otherwise than it was meant."""

import os
import re
from collections.abc import Callable, Collection
from copy import deepcopy
from io import BytesIO
from pathlib import Path
from string import Template
from typing import Any

import yaml

from megatron_rl.config.settings import flag_name
from megatron_rl.errors import InputError
from megatron_rl.util.encodings import MEND, find_encoding

Entry = tuple[str, Any]

TASKS = "--tasks"  # Only a file or Python can give it.
MAX_BYTES = 2**20
MAX_VALUES = 10_000  # With every alias written out.

# In double quotes, the start of a LaTeX command is a control character.
_LATEX_ESCAPE = re.compile(r"(?<!\\)(?:\\\\)*(\\(?:[abefv][a-z]+|text|times|theta|right|neq\b))")
_CUT_TEXT = re.compile(r"[ \t]*#(?=\S)")


def read_config_file(
    path: Path,
    free_text: Collection[str],
    encoding: str | None = None,
    note: Callable[[str], None] = lambda note: None,
) -> list[Entry]:
    """Returns each entry's flag and value. `free_text` are the flags whose values may hold a #."""
    try:
        content = _read_text(path, encoding, note)
        root = yaml.compose(content, yaml.SafeLoader)
        nodes = _all_nodes(root)  # Before loading, which can take as long as writing aliases out.
        values = yaml.safe_load(content)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, secrets and all.
        marks = {"context": error.context_mark, "problem": error.problem_mark}
        parts = (
            getattr(error, part) + (f" (line {at.line + 1}, column {at.column + 1})" if at else "")
            for part, at in marks.items()
            if getattr(error, part)
        )
        raise InputError(f"not valid YAML: {', '.join(parts)}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"not valid YAML: {error}") from None
    if root is None or values is None:
        return []
    if not isinstance(values, dict):
        raise InputError("expected lines of `flag-name: value`")
    for node in nodes:
        _check_keys(node, str)
        _check_escapes(node)
    return _entries(root, free_text)


def _entries(root: yaml.Node, free_text: Collection[str]) -> list[Entry]:
    """Goes by the nodes, since YAML would make one key of `on` and `yes`."""
    _check_keys(root, _flag)
    entries = []
    for key, node in root.value:
        flag, value = _flag(key.value), _loaded(node)
        for inner in _all_nodes(node) if flag in free_text else ():
            _check_not_cut(inner)
        is_tasks = flag == TASKS and isinstance(value, dict)
        entries.append((flag, _tasks(node, free_text) if is_tasks else _as_written(value, node)))
    return entries


def _tasks(root: yaml.Node, free_text: Collection[str]) -> dict[str, Any]:
    """Each task's settings are read as the file's own are."""
    _check_keys(root, _flag)
    tasks = {}
    for name, node in root.value:
        entries = _entries(node, free_text) if isinstance(node, yaml.MappingNode) else None
        tasks[name.value] = None if entries is None else {k[2:]: v for k, v in entries}
    return tasks


def _loaded(node: yaml.Node) -> Any:
    return yaml.SafeLoader("").construct_document(deepcopy(node))  # A merge key would change it.


def expand_variables(path: str) -> str:
    """Does for a path in the file what the shell does on the command line. $$ is a dollar sign."""
    for name in Template(path).get_identifiers():
        if not os.environ.get(name):
            raise InputError(f"${name} in {path} is not set; for a dollar sign, write $$")
    return Template(path).safe_substitute(os.environ)


def _read_text(path: Path, given: str | None, note: Callable[[str], None]) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"it is over the limit of {MAX_BYTES:,} bytes")
    encoding = find_encoding(
        BytesIO(content), given, lambda how: note(f"{path} was {how}"), is_data=False
    )
    try:
        return content.decode(encoding)
    except UnicodeError:
        raise InputError(f"not {encoding} text; {MEND}") from None


def _all_nodes(root: yaml.Node | None) -> list[yaml.Node]:
    nodes = [root] if root else []
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            nodes += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        if len(nodes) > MAX_VALUES:
            raise InputError(f"with its aliases written out, it has over {MAX_VALUES:,} values")
    return nodes


def _check_keys(node: yaml.Node, meaning: Callable[[Any], str]) -> None:
    """YAML loaders keep the last of a repeated key, which would ignore the first in silence."""
    seen = set()
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if key.value == "<<" and meaning is _flag:
            raise _refusal(key, "merge keys are not supported; put what is shared at the top level")
        if meaning(key.value) in seen:
            raise _refusal(key, f"{key.value} is set twice")
        seen.add(meaning(key.value))


def _check_escapes(node: yaml.Node) -> None:
    if getattr(node, "style", None) == '"' and (found := _LATEX_ESCAPE.search(_source(node)[0])):
        raise _refusal(
            node, f"in double quotes, {found[1]} starts with a control character; use single quotes"
        )


def _check_not_cut(node: yaml.Node) -> None:
    is_plain = isinstance(node, yaml.ScalarNode) and node.style is None
    if is_plain and _CUT_TEXT.match(_source(node)[1]):
        raise _refusal(node, "YAML takes a # and all after it for a comment; quote the text")


def _source(node: yaml.Node) -> tuple[str, str]:
    """Returns the node as it was typed, and what follows it."""
    text, start, end = node.start_mark.buffer or "", node.start_mark.index, node.end_mark.index
    return text[start:end], text[end : end + 200]


def _refusal(node: yaml.Node, cause: str) -> InputError:
    return InputError(f"line {node.start_mark.line + 1}: {cause}")


def _as_written(value: Any, node: yaml.Node) -> Any:
    """Each flag parses its own numbers. YAML would make 750 of 12:30, and 8 of 010."""
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(item, inner) for item, inner in zip(value, node.value, strict=True)]
    is_text = isinstance(node, yaml.ScalarNode) and not isinstance(value, bool | None)
    return node.value if is_text else value


def _flag(key: object) -> str:
    return flag_name(str(key).lstrip("-"))
