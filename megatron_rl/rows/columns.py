"""Finds a row's columns by name, however its author spelled them."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.util.text import excerpt


@lru_cache(maxsize=4096)
def column_name(name: object) -> str:
    """Case, spaces and dashes do not tell columns apart."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


class Columns:
    """The names of a row's columns. Rows with the same names share one of these."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self._spellings: dict[str, list[str]] = {}
        for name in names:
            self._spellings.setdefault(column_name(name), []).append(name)
        self._found: dict[Iterable[str], list[str]] = {}

    @staticmethod
    def of(row: Any) -> "Columns":
        if type(row) is not dict and not isinstance(row, Mapping):
            raise InputError(f"a row must be an object with named columns, not {excerpt(row, 60)}")
        return _columns(tuple(row))

    def find(self, wanted: tuple[str, ...]) -> list[str]:
        """Returns the row's own spellings of the wanted names that it has, in their order."""
        if wanted not in self._found:
            self._found[wanted] = [own for name in wanted for own in self._spelled(name)]
        return self._found[wanted]

    def value(self, row: Mapping[str, Any], *wanted: str) -> Any:
        """Returns the first of these columns that is not null, or else None."""
        return next((row[name] for name in self.find(wanted) if row[name] is not None), None)

    def _spelled(self, name: str) -> list[str]:
        alike = [name] if name in self.names else self._spellings.get(column_name(name), [])
        if len(alike) > 1:
            raise InputError(f"the columns {excerpt(alike)} read alike; rename one")
        return alike


_columns = lru_cache(maxsize=256)(Columns)
