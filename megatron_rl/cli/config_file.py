"""Reads --config."""

from pathlib import Path
from typing import Any

import yaml

from megatron_rl.errors import InputError
from megatron_rl.settings import flag_name


def read_config_file(path: Path) -> list[tuple[str, Any]]:
    """Each entry's flag and value. A key may have dashes or underscores."""
    try:
        content = path.read_bytes()
        root, values = yaml.compose(content, yaml.SafeLoader), yaml.safe_load(content)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"not valid YAML: {error}") from None
    if root is None or values is None:
        return []
    if not isinstance(values, dict):
        raise InputError("expected lines of `flag-name: value`")

    # YAML loaders keep the last of a repeated key, which would ignore the first in silence.
    seen = set()
    for key, _ in root.value:
        if key.value == "<<":
            raise InputError(f"line {key.start_mark.line + 1}: merge keys are not supported")
        if _flag(key.value) in seen:
            raise InputError(f"line {key.start_mark.line + 1}: {key.value} is set twice")
        seen.add(_flag(key.value))
    pairs = zip(values.items(), root.value, strict=True)
    return [(_flag(key), _as_written(value, node)) for (key, value), (_, node) in pairs]


def _as_written(value: Any, node: yaml.Node) -> Any:
    """Each flag parses its own numbers. YAML would make 750 of 12:30, and 8 of 010."""
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(item, inner) for item, inner in zip(value, node.value, strict=True)]
    is_text = isinstance(node, yaml.ScalarNode) and not isinstance(value, bool | None)
    return node.value if is_text else value


def _flag(key: object) -> str:
    return flag_name(str(key).lstrip("-"))
