"""Fills $VARIABLES into the settings that take a URL or JSON, and refuses masked values."""

import json
import os
import re
from typing import Any

from megatron_rl.config.sections import OWN_FLAGS
from megatron_rl.config.settings import Flag, flag_name, json_object
from megatron_rl.errors import InputError
from megatron_rl.util.problems import Problems
from megatron_rl.util.secrets import MASK, VARIABLE, map_texts, remember, secrets_in

_ESCAPE_OR_VARIABLE = re.compile(rf"\$\$(?=[A-Z][A-Z0-9_]|\{{[A-Za-z_])|{VARIABLE.pattern}")


def fill_variables(given: dict[str, Any], problems: Problems, origin: str = "") -> dict[str, Any]:
    """Changes `given`, and has its secrets remembered. Returns what it changed, as written."""
    as_text, written = json.dumps(given), {}
    values: set[str] = set()
    for name, value in list(given.items()):
        takes_variables = name in OWN_FLAGS and OWN_FLAGS[name].takes_credentials
        try:
            if MASK in json.dumps(value):
                hint = ", with a $VARIABLE for the secret if it is to be stored" * takes_variables
                raise InputError(f"has a secret that was stored as {MASK}; give it again{hint}")
            if (
                takes_variables
                and value
                and (filled := _filled(value, OWN_FLAGS[name], values)) != value
            ):
                given[name], written[name] = filled, value
        except InputError as error:
            problems.add_unread(flag_name(name), f"{origin}{flag_name(name)} {error}")
            del given[name]
    remember(secrets_in(given) | {value for value in values if not _is_plain(value, as_text)})
    return written


def _is_plain(value: str, settings: str) -> bool:
    """A variable may as well hold a word, a folder, or what another setting has in the open."""
    return value.isalpha() or value in settings or os.path.exists(value)  # noqa: PTH110 - never raises


def _filled(value: Any, flag: Flag, values: set[str]) -> Any:
    def look_up(found: re.Match[str]) -> str:
        if not (name := found["bare"] or found["braced"]):
            return "$"
        if not os.environ.get(name):
            raise InputError(f"uses ${name}, which is not set; for a dollar sign there, write $$")
        values.add(os.environ[name])
        return os.environ[name]

    filled = map_texts(value, lambda text: _ESCAPE_OR_VARIABLE.sub(look_up, text))
    is_url = flag.parse is not json_object and filled != value
    if is_url and not filled.startswith(("http://", "https://")):
        raise InputError("must start with http:// or https:// once its variables are filled in")
    return filled
