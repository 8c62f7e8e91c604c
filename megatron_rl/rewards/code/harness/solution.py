"""The model's code, in a process of its own that has never held an expected output."""

import builtins
import json
import operator
import os
import random
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from io import StringIO
from types import ModuleType
from typing import IO, Any

from .values import TYPES, Exchange

# LeetCode's solutions may use these, and what is in them, without an import.
_PRELUDE = ("string", "re", "math", "heapq", "bisect", "itertools", "functools", "collections")
_STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2, os.devnull: 2}
_DEEPEST = 10**6


def run_program(code: str) -> None:
    _load("__main__", code)


def print_result(code: str, function: str, arguments: list[Any]) -> None:
    """Writes it as JSON, and drops whatever the code itself prints."""
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        _add_prelude()
        names = _load("solution", code)
        called = names[function] if function in names else getattr(names["Solution"](), function)
        json.dump(called(*arguments), output, default=operator.methodcaller("tolist"))


def serve(setup: str, code: str, requests: IO[str], replies: IO[str]) -> None:
    """Does for the tests whatever they ask of the solution's objects."""
    if "class Solution" in code:
        _add_prelude()
    is_body = code.lstrip("\n").startswith((" ", "\t"))  # It goes on where `setup` ends.
    names = _load("solution", *([f"{setup}\n{code}"] if is_body else [setup, code]))
    objects: dict[int, Any] = {}

    def number_of(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    actions: dict[str, Callable[..., Any]] = {
        **vars(operator),
        **vars(builtins),
        "find": names.__getitem__,
        "call": lambda function, /, *arguments, **named: function(*arguments, **named),
    }
    for line in requests:
        action, sent, is_captured = json.loads(line)
        exchange = Exchange(number_of, objects.__getitem__)
        reply = _answer(actions[action], sent, exchange, is_captured)
        print(json.dumps(reply), file=replies, flush=True)


def _answer(act: Callable[..., Any], sent: Any, exchange: Exchange, is_captured: bool) -> list[Any]:
    """Returns the error's class, the result, each argument that has changed, and the output."""
    arguments, named = exchange.decode(sent)
    before = [(one, json.dumps(exchange.encode_content(one))) for one in exchange.mutables]
    error, printed = None, StringIO()
    try:
        with redirect_stdout(printed if is_captured else sys.stdout):
            result = act(*arguments, **named)
    except Exception as raised:
        kinds = (kind.__name__ for kind in type(raised).__mro__ if kind in TYPES.values())
        error, result = next(kinds), str(raised)
    after = ((exchange.encode_content(one), old) for one, old in before)
    changed = [new if json.dumps(new) != old else None for new, old in after]
    return [error, exchange.encode(result), changed, printed.getvalue()]


def _load(name: str, *sources: str) -> dict[str, Any]:
    random.seed(0)
    sys.setrecursionlimit(_DEEPEST)
    vars(builtins).update(open=partial(_open, open), exit=sys.exit, quit=sys.exit)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = "solution.py"
    for source in sources:
        exec(compile(source, "solution.py", "exec"), vars(module))
    return vars(module)


def _open(plain_open: Callable[..., Any], file: Any, *arguments: Any, **named: Any) -> Any:
    """The sandbox has no such paths, and no file may be opened for writing."""
    return plain_open(os.dup(_STREAMS[file]) if file in _STREAMS else file, *arguments, **named)


def _add_prelude() -> None:
    """They go among the built-ins, so that `gcd` does not count as the solution's own."""
    names: dict[str, Any] = {"sys": sys, "random": random, "operator": operator}
    for module in map(import_module, ("typing", *_PRELUDE)):
        public = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
        names |= {name: getattr(module, name) for name in public}
        names.setdefault(module.__name__, module)
    names["bisect"] = import_module("bisect")  # And not its function of the same name.
    vars(builtins).update(names | vars(builtins))
