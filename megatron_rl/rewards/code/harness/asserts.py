"""Runs a row's asserts, on stand-ins for the objects that live in the solution's process."""

import builtins
import json
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection
from functools import partialmethod
from importlib import import_module
from math import inf
from typing import IO, Any

from .values import TYPES, Exchange

# Tests may count on the solution's imports, which must not be its to replace.
HELPERS: dict[str, Any] = {"inf": inf}
HELPERS |= {kind.__name__: kind for kind in (Counter, OrderedDict, defaultdict, deque)}

_ASKED: tuple[str, ...] = ("bool", "len", "iter", "next", "str", "repr", "hash")
_ASKED += ("getitem", "setitem", "delitem", "setattr")
_OPERATORS = ("eq", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "matmul")


class Stop(BaseException):
    """The tests cannot go on."""


class Solution:
    """`outcome` is set when the tests cannot go on, since they may catch every exception."""

    def __init__(self, requests: IO[str], replies: IO[str]) -> None:
        self._requests, self._replies = requests, replies
        self._stand_ins: dict[int, _StandIn] = {}
        self.is_used = False
        self.outcome: str | None = None

    def stop(self, outcome: str) -> Stop:
        self.outcome = self.outcome or outcome
        return Stop()

    def ask(self, action: str, /, *arguments: Any, **named: Any) -> Any:
        self.is_used = True
        exchange = Exchange(self._number_of, self._stand_in)
        is_captured = sys.stdout is not sys.__stdout__
        request = json.dumps([action, exchange.encode((arguments, named)), is_captured])
        try:
            print(request, file=self._requests, flush=True)
            error, result, changed, printed = json.loads(self._replies.readline())
            for mutable, new in zip(exchange.mutables.copy(), changed, strict=True):
                if new is not None:
                    _overwrite(mutable, exchange.decode_content(new))
            result = exchange.decode(result)
            if is_captured and printed:
                sys.stdout.write(printed)
        except Exception:
            raise self.stop("lost") from None
        if error is None:
            return result
        kind = TYPES.get(str(error), RuntimeError)
        ends_a_loop = kind is StopIteration and action != "next"  # Such as the tests' own.
        if ends_a_loop or not issubclass(kind, Exception):
            kind = RuntimeError
        raise kind.__new__(kind, str(result))

    def _stand_in(self, number: int) -> "_StandIn":
        return self._stand_ins.setdefault(number, _StandIn(self, number))

    def _number_of(self, value: Any) -> int:
        if not isinstance(value, _StandIn):
            raise self.stop(f"the tests pass a {type(value).__name__}, which is not plain data")
        return value._number


class _StandIn:
    """It equals no plain value, and no such value is ever sent to be compared or subtracted."""

    _solution: Solution
    _number: int

    def __init__(self, solution: Solution, number: int) -> None:
        vars(self).update(_solution=solution, _number=number)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self._solution.ask("call", self, *arguments, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            raise AttributeError(name)
        return self._solution.ask("getattr", self, name)

    def __instancecheck__(self, other: Any) -> bool:
        return isinstance(other, _StandIn) and self._solution.ask("isinstance", other, self)

    def _ask(self, action: str, *arguments: Any) -> Any:
        return self._solution.ask(action, self, *arguments)

    def _operate(self, action: str, other: Any) -> Any:
        return self._ask(action, other) if isinstance(other, _StandIn) else NotImplemented


for _name in (*_ASKED, *_OPERATORS):
    _method = _StandIn._ask if _name in _ASKED else _StandIn._operate
    setattr(_StandIn, f"__{_name}__", partialmethod(_method, _name))


def _overwrite(argument: Any, new: Any) -> None:
    """The solution has changed an argument in place."""
    if isinstance(argument, dict | set):
        argument.clear()
        argument.update(new)
    elif isinstance(argument, list | deque | bytearray):
        argument.clear()
        argument.extend(new)
    elif hasattr(type(argument), "ndim"):
        argument[...] = new


class _Builtins(dict[str, Any]):
    def __init__(self, solution: Solution, own: Collection[str]) -> None:
        super().__init__({k: v for k, v in (vars(builtins) | HELPERS).items() if k not in own})
        self._solution, self._own = solution, own

    def __missing__(self, name: str) -> Any:
        if name in self._own:
            return self._solution.ask("find", name)
        return import_module("numpy" if name == "np" else name)


def run(solution: Solution, setup: str, tests: str, own: Collection[str]) -> str:
    """Returns "passed", "failed", "timeout", "lost", or else what is wrong with the tests.

    `own` are the names that the solution has to define. The rest of `setup` is the tests' to keep.
    """
    random.seed(0)
    names = {"__name__": "__main__", "__builtins__": _Builtins(solution, own)}
    try:
        exec(compile(setup, "setup.py", "exec"), names)
        for name in own:
            names.pop(name, None)
        exec(compile(tests, "tests.py", "exec", optimize=0), names)
    except BaseException as error:
        if not (solution.outcome or solution.is_used):
            return f"the tests raise {error!r:.200} before they call the code"
        return solution.outcome or "failed"
    return solution.outcome or ("passed" if solution.is_used else "the tests never call the code")
