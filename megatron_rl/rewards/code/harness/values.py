"""Python's values as JSON. Unlike a pickle, what a solution sends can only ever be data."""

import builtins
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from importlib import import_module
from typing import Any

# Each kind with how to take it apart and how to make it again. A subclass precedes its base.
_KINDS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    type({}.keys()): (list, lambda keys: dict.fromkeys(keys).keys()),
    type({}.items()): (list, lambda pairs: dict(pairs).items()),
    **{kind: (list, kind) for kind in (list, tuple, set, frozenset, deque, bytes, bytearray)},
    Counter: (lambda one: one.items(), lambda pairs: Counter(dict(pairs))),
    **{kind: (lambda one: one.items(), kind) for kind in (OrderedDict, dict)},
    complex: (lambda one: (one.real, one.imag), lambda parts: complex(*parts)),
    Fraction: (Fraction.as_integer_ratio, lambda parts: Fraction(*parts)),
    Decimal: (Decimal.as_tuple, Decimal),
    range: (lambda one: (one.start, one.stop, one.step), lambda parts: range(*parts)),
    timedelta: (lambda one: (one.days, one.seconds, one.microseconds), lambda p: timedelta(*p)),
    datetime: (lambda one: [one.isoformat()], lambda parts: datetime.fromisoformat(*parts)),
    date: (lambda one: [one.isoformat()], lambda parts: date.fromisoformat(*parts)),
    time: (lambda one: [one.isoformat()], lambda parts: time.fromisoformat(*parts)),
}
_MAKERS = {kind.__name__: make for kind, (_, make) in _KINDS.items()}
_MAKERS["namedtuple"] = lambda parts: namedtuple("Result", parts[0], rename=True)(*parts[1:])
_MAKERS["defaultdict"] = lambda parts: defaultdict(parts[0], parts[1:])
_FACTORIES = (int, float, list, set, dict)
TYPES = {name: kind for name, kind in vars(builtins).items() if isinstance(kind, type)}
_MUTABLE = {"list", "set", "deque", "bytearray", "array"}
_MUTABLE |= {"dict", "Counter", "OrderedDict", "defaultdict"}


class Exchange:
    """One side of a request and its reply.

    Both sides list the mutable values in the order in which they travel. One that comes again
    travels as its place there, so what is one object on this side is one on the other.
    """

    def __init__(self, number_of: Callable[[Any], int], object_of: Callable[[int], Any]) -> None:
        self._number_of, self._object_of = number_of, object_of
        self.mutables: list[Any] = []
        self._places: dict[int, int] = {}

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if id(value) in self._places:
            return ["same", self._places[id(value)]]
        self._keep(encoded := self.encode_content(value), value)
        return encoded

    def decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        if encoded[0] == "same":
            return self.mutables[encoded[1]]
        self._keep(encoded, value := self.decode_content(encoded))
        return value

    def encode_content(self, value: Any) -> Any:
        """An object of any other kind stays where it is, and travels as its number."""
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", list(map(self.encode, (tuple(value._fields), *value)))]
        if isinstance(value, defaultdict) and value.default_factory in _FACTORIES:
            return ["defaultdict", list(map(self.encode, (value.default_factory, *value.items())))]
        for kind, (parts_of, _) in _KINDS.items():
            if isinstance(value, kind):
                return [kind.__name__, list(map(self.encode, parts_of(value)))]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return ["array" if value.ndim else "scalar", self._apart().encode(value.tolist())]
        if type(value) is type and TYPES.get(value.__name__) is value:
            return ["type", value.__name__]
        return ["object", self._number_of(value)]

    def decode_content(self, encoded: list[Any]) -> Any:
        name, content = encoded
        if name == "object":
            return self._object_of(content)
        if name == "type":
            return TYPES[content]
        if name in ("array", "scalar"):
            plain = self._apart().decode(content)
            return import_module("numpy").array(plain) if name == "array" else plain
        return _MAKERS[name](list(map(self.decode, content)))

    def _keep(self, encoded: list[Any], value: Any) -> None:
        if encoded[0] in _MUTABLE:
            self._places[id(value)] = len(self.mutables)
            self.mutables.append(value)

    def _apart(self) -> "Exchange":
        """For an array's lists, which are made anew each time."""
        return Exchange(self._number_of, self._object_of)
