"""From the keyword arguments of `megatron_rl.train` to a Config."""

import os
import pickle
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from megatron_rl.config import Config
from megatron_rl.config.flags import read_settings
from megatron_rl.config.sections import SECTIONS
from megatron_rl.config.settings import flag_name
from megatron_rl.util.given import Given
from megatron_rl.util.problems import Problems
from megatron_rl.util.text import excerpt

_SHORT_NAMES = {"rewards": "custom_rm_path", "agent": "custom_agent_function_path"}
_DATA = ("prompt_data", "eval_prompt_data", "expert_data", "eval_expert_data")
_IN_WORKERS = ("custom_rm_path", "tools", "environment", "custom_agent_function_path")
_CODE = (*_IN_WORKERS, "custom_advantage_function_path", "custom_loss_function_path")


def read_python_settings(settings: Mapping[str, Any], problems: Problems) -> Config:
    """Objects pass through the flags' parser by name, and are then put back."""
    objects, words = _Objects(problems), {}
    for name, value in settings.items():
        setting = _SHORT_NAMES.get(name, name)
        if value is not None and setting in words:
            problems.add(f"{name}= is given twice, under two names; give one")
        elif value is not None:
            words[setting] = objects.named(setting, value)
    config = read_settings(words, problems)
    sections = {
        name: replace(own, **{key: objects.restored(value) for key, value in vars(own).items()})
        for name in SECTIONS
        for own in [getattr(config, name)]
    }
    return replace(config, **sections)


class _Objects:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._given: dict[str, Given] = {}
        self._counts: Counter[str] = Counter()

    def named(self, setting: str, value: Any) -> Any:
        """Returns the value in the types of a config file, with a name for each object."""
        if setting in _DATA and _is_rows(value):
            return self._add(value, "rows")
        if setting in _CODE and callable(value):
            given = self._add(value, _name_of(value))
            if setting in _IN_WORKERS:
                self._check_travels(setting, given)
            return given
        if isinstance(value, list | tuple):
            return [self.named(setting, item) for item in value]
        if isinstance(value, Mapping):
            return {key: self.named(setting, item) for key, item in value.items()}
        if isinstance(value, Integral) and not isinstance(value, bool):
            return int(value)
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def restored(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.restored, value))
        return self._given.get(value, value) if isinstance(value, str) else value

    def _add(self, value: Any, name: str) -> Given:
        self._counts[name] += 1
        given = Given.of(value, name, self._counts[name])
        return self._given.setdefault(given, given)

    def _check_travels(self, setting: str, given: Given) -> None:
        try:
            pickle.dumps(given)
        except Exception as error:  # Whatever the function refers to may raise its own.
            self._problems.add(
                f"{flag_name(setting)} {given} runs in a worker process, and cannot be sent there "
                f"({excerpt(error)}); make what it refers to inside it, or give it as FILE.py:NAME"
            )


def _is_rows(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    return (
        hasattr(value, "with_format") and hasattr(value, "num_rows") and not isinstance(value, dict)
    )


def _name_of(code: Any) -> str:
    code = getattr(code, "func", code)  # A partial has the name of its function.
    return re.sub(r"\W", "", getattr(code, "__name__", type(code).__name__))
