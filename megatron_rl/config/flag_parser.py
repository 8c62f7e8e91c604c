"""Reads flags and config files one flag at a time, so that a bad one hides no other."""

import argparse
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import Field, dataclass, field, fields
from itertools import combinations
from typing import Any

from megatron_rl.config.config_file import TASKS, expand_variables
from megatron_rl.config.parser import Parser, explained
from megatron_rl.config.peer_flags import ARCHITECTURE, IGNORED, MAPPED, PASS_THROUGH, PEER_FLAGS
from megatron_rl.config.peer_kinds import IgnoredFlag
from megatron_rl.config.sections import SECTIONS, default_of
from megatron_rl.config.settings import Flag, flag_name, fraction, json_object, non_negative
from megatron_rl.config.tasks import TASK_SETTINGS
from megatron_rl.config.unknown_flags import explain_unknown
from megatron_rl.errors import InputError
from megatron_rl.util.problems import Problems
from megatron_rl.util.secrets import masked_setting
from megatron_rl.util.text import excerpt

PATH_WORDS = ("PATH", "DIR", "FILE", "TEMPLATE", "NAME_OR_DIR", ("NAME", "PATH"))
_LISTED_IN_HELP: dict[str, Iterable[str]] = {
    "Passed through to megatron-core": PASS_THROUGH,
    "Checked against the model's config": ARCHITECTURE,
    "Taken as a setting of ours": MAPPED,
    "Accepted with a note, as they change nothing": IGNORED,
}
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)


@dataclass
class Reading:
    values: dict[str, Any] = field(default_factory=dict)  # By the setting's name.
    typed: dict[str, str] = field(default_factory=dict)  # The spelling that each was given in.
    notes: list[str] = field(default_factory=list)


class FlagParser:
    """What is wrong goes to `problems`, and reading goes on."""

    def __init__(self, prog: str, usage: str, problems: Problems) -> None:
        self._problems = problems
        self._flags: dict[str, tuple[str, Flag]] = {}  # Each spelling's setting.
        self._parser = Parser(
            prog=prog,
            usage=usage,
            argument_default=argparse.SUPPRESS,
            epilog=" ".join(
                f"{title}: {', '.join(map(flag_name, table))}.\n"
                for title, table in _LISTED_IN_HELP.items()
            ),
            formatter_class=_HelpFormatter,
        )
        order = "these same names; a later file wins, and the command line wins over all"
        file = Flag(order, str, metavar="FILE.yaml", many=True)
        self._add(self._parser, "config", file, file.help)
        for kind in SECTIONS.values():
            group = self._parser.add_argument_group(kind.__doc__)
            for item in fields(kind):
                self._add(group, item.name, item.metadata["flag"], _help(item), item.default)
                if item.name == "grpo_clamp_eps_upper":
                    self._add(group, "eps_clip", Flag("", fraction), "sets both bounds")
        for name, row in PEER_FLAGS.items():
            many = isinstance(row, IgnoredFlag) and row.many
            self._add(self._parser, name, Flag("", row.parse, many=many), argparse.SUPPRESS)

    def read(self, argv: Sequence[str]) -> Reading:
        return self._read(_by_flag(argv), "")

    def read_entries(
        self, entries: Sequence[tuple[str, Any]], origin: str = "", *, expands: bool = False
    ) -> Reading:
        """Takes each flag with its value. `origin` starts the message of a problem."""
        for (first, _), (second, _) in combinations(entries, 2):
            if first in self._flags and self._flags[first] == self._flags.get(second):
                self._problems.add(
                    f"{origin}{first[2:]} and {second[2:]} are the same setting; give one"
                )
        typed: list[list[str]] = []
        for given, value in entries:
            if given != TASKS and (name := self._recognise(given, origin)):
                try:
                    typed += _as_words(name, self._flags[name][1], value, expands)
                except InputError as error:
                    self._add_unread(name, f"{origin}{error}")
        reading = self._read(typed, origin)
        if TASKS in dict(entries):
            reading.values["tasks"] = self._read_tasks(dict(entries)[TASKS] or {}, origin, expands)
        return reading

    def _read_tasks(self, given: Any, origin: str, expands: bool) -> dict[str, dict[str, Any]]:
        """Returns each one's values by the setting's name, with its `weight` if it has one."""
        if not (isinstance(given, dict) and all(isinstance(t, dict) for t in given.values())):
            self._problems.add(
                f"{origin}tasks must give each name its settings, as in "
                "`math: {prompt-data: math.jsonl, rm-type: math}`"
            )
            self._problems.refuse()  # Other checks would only find the tasks' settings missing.
        tasks = {}
        for name, settings in given.items():
            if not re.fullmatch(r"[\w.-]+", name):
                self._problems.add(
                    f"{origin}a task's name must be made of letters, digits, dots and dashes, and "
                    f"{_quoted(name)} is not"
                )
            entries = [(flag_name(key), value) for key, value in settings.items()]
            tasks[name] = self._read_task(dict(entries), f"{origin}task {name}: ", expands)
        return tasks

    def _read_task(self, entries: dict[str, Any], origin: str, expands: bool) -> dict[str, Any]:
        weight = {}
        if "--weight" in entries:
            try:
                weight["weight"] = non_negative(str(given := entries.pop("--weight")))
            except ValueError as expected:
                self._problems.add(f"{origin}weight must be {expected}, not {_quoted(given)}")
        values = self.read_entries(list(entries.items()), origin, expands=expands).values
        # With null, a task does without what the top level sets.
        emptied = (key for key, value in entries.items() if value in (None, [], {}))
        names = {self._flags[key][0] for key in emptied if key in self._flags} - values.keys()
        for name in sorted((values.keys() | names) - set(TASK_SETTINGS)):
            self._problems.add(
                f"{origin}{flag_name(name)} is the same for all tasks; give it at the top level"
            )
        values = {name: default_of(name) for name in names if name in TASK_SETTINGS} | values
        return {k: v for k, v in sorted(values.items()) if k in TASK_SETTINGS} | weight

    def _read(self, typed: Iterable[list[str]], origin: str) -> Reading:
        namespace, reading = argparse.Namespace(), Reading()
        for first, *words in typed:
            given, equals, value = first.partition("=")
            if given in ("-h", "--help"):
                self._parser.parse_args([given])
            left, is_private = [first], False
            if _FLAG.fullmatch(first):
                if not (name := self._recognise(given, origin)):
                    continue
                try:
                    words = [name + equals + value, *words]
                    left = self._parser.parse_known_args(words, namespace)[1]
                    reading.typed[self._flags[name][0]] = name
                    is_private = self._flags[name][1].takes_credentials
                except InputError as error:
                    self._add_unread(name, f"{origin}{error}")
                    continue
            for word in left[:1]:
                shown = f"the second word after {given}" if is_private else _quoted(word)
                self._problems.add(
                    f"{origin}{shown} belongs to no flag; quote a value that has spaces"
                )
        reading.values = {name: _frozen(value) for name, value in vars(namespace).items()}
        return reading

    def _recognise(self, name: str, origin: str) -> str | None:
        """A typing error is read as it was meant, so that the later checks see the whole run."""
        if name in self._flags:
            return name
        problem, meant = explain_unknown(name, self._flags)
        if name == TASKS:
            problem, meant = "tasks are given in the file of --config, as `tasks:`", None
        self._problems.add(origin + problem)
        return meant

    def _add_unread(self, spelling: str, problem: str) -> None:
        name = self._flags[spelling][0]
        self._problems.add_unread(
            flag_name(MAPPED[name].target if name in MAPPED else name), problem
        )

    def _add(self, group: Any, name: str, flag: Flag, help: str, default: Any = None) -> None:
        names = [flag_name(name), *flag.aliases]
        self._flags.update(dict.fromkeys(names, (name, flag)))
        if flag.parse is None:
            negation = _negation(names[0])
            self._flags[negation] = name, flag
            on, off = (
                (argparse.SUPPRESS, f"do not {help}") if default else (help, argparse.SUPPRESS)
            )
            group.add_argument(*names, dest=name, action="store_true", help=on)
            group.add_argument(negation, dest=name, action="store_false", help=off)
            return
        options: dict[str, Any] = {"choices": flag.choices, "metavar": flag.metavar}
        if not flag.choices and not flag.metavar:
            options["metavar"] = "NAME" if name.endswith("_key") else "N"
        if isinstance(flag.metavar, tuple):
            options.update(action="append", nargs=len(flag.metavar))
        elif flag.many:
            options.update(action="extend", nargs="+")
        convert = explained(flag.parse, quotes=not flag.takes_credentials)
        group.add_argument(*names, dest=name, type=convert, help=help, **options)


class _HelpFormatter(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        paragraphs = (part.strip() for part in text.strip().split("\n"))
        return "\n\n".join(textwrap.fill(p, width, break_on_hyphens=False) for p in paragraphs)


def _by_flag(argv: Sequence[str]) -> list[list[str]]:
    """Returns each flag with the words that follow it."""
    typed: list[list[str]] = []
    for word in argv:
        # As in argparse, text with a space is a value even if it starts with a dash.
        is_flag = _FLAG.fullmatch(word) and (word.startswith("--") or " " not in word)
        if is_flag or not typed:
            typed.append([])
        typed[-1].append(word)
    return typed


def _as_words(name: str, flag: Flag, value: Any, expands: bool) -> Iterator[list[str]]:
    """Yields one entry as it would be typed."""

    def word(item: Any) -> str:
        if isinstance(item, dict) and flag.parse is json_object:
            return json.dumps(item, default=str)
        if isinstance(item, bool) or not isinstance(item, str | int | float):
            raise InputError(f"{name[2:]} cannot be {_quoted(item)}; quote it if it is text")
        return expand_variables(str(item)) if expands and flag.metavar in PATH_WORDS else str(item)

    if value is None:
        return
    if flag.parse is None:
        if not isinstance(value, bool):
            raise InputError(f"{name[2:]} must be true or false, not {_quoted(value)}")
        yield [name if value else _negation(name)]
    elif isinstance(flag.metavar, tuple):
        pairs = list(value.items()) if isinstance(value, dict) else value
        if not isinstance(pairs, list):
            raise InputError(f"{name[2:]} must be a list of [{', '.join(flag.metavar)}]")
        pairs = pairs if all(isinstance(pair, list | tuple) for pair in pairs) else [pairs]
        yield from ([name, *map(word, pair)] for pair in pairs)
    else:
        items = value if flag.many and isinstance(value, list) else [value]
        yield from ([f"{name}={word(item)}"] for item in items)


def _quoted(value: Any) -> str:
    return excerpt(repr(masked_setting(value)))


def _help(item: Field[Any]) -> str:
    shows_default = item.default not in (None, (), "") and not isinstance(item.default, bool)
    return item.metadata["flag"].help + (f" ({item.default})" if shows_default else "")


def _negation(name: str) -> str:
    return f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
