"""Loads what a flag names as FILE.py:NAME or package.module.name."""

import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.text import excerpt


def load_named(path: str) -> Any:
    file, _, name = path.rpartition(":")
    if not file.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return pkgutil.resolve_name(path)
    sys.path.insert(0, str(Path(file).resolve().parent))
    # By its own name, so that processes which it starts can import it, unless that is taken.
    stem = Path(file).stem
    spec = importlib.util.spec_from_file_location(
        f"user_{stem}" if stem in sys.modules else stem, file
    )
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


@cache
def load_function(path: str, flag: str) -> Callable[..., Any]:
    """Into this process."""
    try:
        function = load_named(path)
    except Exception as error:
        raise InputError(f"cannot load {flag} {path}: {describe_error(error)}") from None
    if not callable(function):
        raise InputError(f"{flag} {path} is not a function")
    return function


def describe_error(error: BaseException) -> str:
    """With the line of the user's that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = frame.filename.startswith((str(Path(__file__).parent), "<frozen"))
    place = "" if is_ours else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return excerpt(f"{type(error).__name__}: {error}", 300) + place
