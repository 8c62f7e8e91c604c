"""Collects what is wrong with a launch, so that one refusal can list all of it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from megatron_rl.errors import InputError
from megatron_rl.util.secrets import masked


class ProblemsError(InputError):
    """Each of its arguments is one problem."""

    def __str__(self) -> str:
        if len(self.args) == 1:
            return self.args[0]
        return "\n  - ".join([f"the settings have {len(self.args)} problems:", *self.args])


class Problems:
    def __init__(self) -> None:
        self._found: dict[str, None] = {}
        self._unread: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def add(self, *problems: str) -> None:
        """Leaves out one that may only follow from a value which could not be read."""
        sound = (p for p in problems if not any(_names(p, flag) for flag in self._unread))
        self._found |= dict.fromkeys(sound)

    def add_unread(self, flag: str, problem: str) -> None:
        """Adds a problem that has left this flag without its value."""
        self._found[problem] = None
        self._unread.append(flag)

    @contextmanager
    def caught(self, prefix: str = "") -> Iterator[None]:
        """A refusal inside ends only the block, and joins the list."""
        try:
            yield
        except InputError as error:
            found = error.args if isinstance(error, ProblemsError) else [error]
            self.add(*(f"{prefix}{problem}" for problem in found))

    def refuse(self, spellings: Mapping[str, str] | None = None) -> None:
        """Raises if there are any. `spellings` has what the user typed for a flag of ours."""

        def explained(problem: str) -> str:
            typed = (spellings or {}).items()
            others = [f"{word} sets {flag}" for flag, word in typed if _names(problem, flag)]
            return f"{problem} ({'; '.join(others)})" if others else problem

        refuse(map(explained, self._found))


def refuse(problems: Iterable[str]) -> None:
    if found := dict.fromkeys(map(masked, problems)):
        raise ProblemsError(*found)


def _names(problem: str, flag: str) -> bool:
    return bool(re.search(rf"{re.escape(flag)}(?![\w-])", problem))
