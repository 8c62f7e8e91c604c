"""Lets an object of a Python caller's stand where a flag has a path."""

import pickle
import sys
from functools import cached_property
from typing import Any

import cloudpickle

_PREFIX = "<python"


class PythonObject(str):
    """The object's name, which is all that settings and logs keep of it."""

    @classmethod
    def of(cls, value: Any, name: str, number: int = 1) -> "PythonObject":
        """`number` tells objects of one name apart."""
        given = cls(f"{_PREFIX}{f' {number}' * (number > 1)}>:{name}")
        given.value = value
        return given

    @cached_property
    def value(self) -> Any:
        """A worker unpickles it only on first use, where a failure is reported as the user's."""
        content, search_path = vars(self)["sent"]
        sys.path[:0] = [folder for folder in search_path if folder not in sys.path]
        return pickle.loads(content)

    def __getstate__(self) -> dict[str, Any]:
        # A pickled function may name its module, which the worker must find as this process did.
        return {"sent": vars(self).get("sent") or (cloudpickle.dumps(self.value), sys.path)}


def is_lost(path: str) -> bool:
    """Returns whether it only names an object that an earlier process was given."""
    return path.startswith(_PREFIX) and not isinstance(path, PythonObject)
