"""Loads what a flag names as FILE.py:NAME or package.module.name, and reports its faults.

Code that runs in the rank itself has no worker that could be killed, so its calls are limited here.
"""

import ast
import faulthandler
import importlib.util
import signal
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from megatron_rl.errors import InputError, RunError
from megatron_rl.util.python_objects import PythonObject
from megatron_rl.util.text import excerpt

_STDERR = 2


def load_named(path: str, registry: str | None = None) -> Any:
    """A name that the module lacks is looked up in its dict `registry`, as plugins fill it."""
    if isinstance(path, PythonObject):
        return path.value
    file, _, name = path.rpartition(":")
    if file.endswith(".py"):
        module = _load_file(Path(file).resolve())
    else:
        sys.path.insert(0, str(Path.cwd()))
        module, name = (import_module(file), name) if file else _import_longest(name)
    registered = getattr(module, registry, {}) if registry else {}
    if name in registered and not hasattr(module, name):
        return registered[name]
    return reduce(getattr, name.split("."), module)


def _import_longest(path: str) -> tuple[ModuleType, str]:
    """Returns the module and the rest of the path. An import that fails raises its own error."""
    first, *rest = path.split(".")
    module = import_module(first)
    while len(rest) > 1 and hasattr(module, "__path__"):
        if importlib.util.find_spec(f"{module.__name__}.{rest[0]}") is None:
            break
        module = import_module(f"{module.__name__}.{rest.pop(0)}")
    return module, ".".join(rest)


@cache  # Tools that one file defines share its state.
def _load_file(file: Path) -> ModuleType:
    imports = [n for n in ast.walk(ast.parse(file.read_bytes(), file)) if type(n) is ast.ImportFrom]
    packages = len(list(takewhile(lambda folder: (folder / "__init__.py").exists(), file.parents)))
    levels = max((node.level for node in imports), default=0)
    root = file.parents[max(packages, levels)]
    name = ".".join(file.with_suffix("").relative_to(root).parts)
    if levels:
        sys.path[:] = [str(root), *sys.path, str(file.parent)]
        return import_module(name)
    # Without relative imports, the package's __init__.py need not run, and it may be heavy.
    if packages and file.stem.isidentifier() and importlib.util.find_spec(file.stem) is not None:
        sys.path.append(str(root))  # Its folder would hide the library of the file's name.
    else:
        name = file.stem
        sys.path[:] = [str(file.parent), *sys.path, str(root)]
    # By its own name, so that processes which it starts can import it, unless that is taken.
    spec = importlib.util.spec_from_file_location(
        f"user_{name}" if name in sys.modules else name, file
    )
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def load_function(path: str, flag: str) -> Callable[..., Any]:
    """Imports the named function into this process."""
    try:
        function = load_named(path)
    except Exception as error:
        raise InputError(f"cannot load {flag} {path}: {describe_error(error)}") from None
    if not callable(function):
        raise InputError(f"{flag} {path} is not a function")
    return function


def forget_loaded_code() -> None:
    """A later run in this process must find a file as it is then, and its own objects."""
    _load_file.cache_clear()
    load_function.cache_clear()


def describe_error(error: BaseException) -> str:
    """Returns the error as one line, with the place in the user's code that raised it."""
    return excerpt(f"{type(error).__name__}: {error}", 300) + place_of(error)


def place_of(error: BaseException) -> str:
    """The user's own line says more than the line of a library that it called."""
    ours = (str(Path(__file__).parents[1]), "<frozen")
    libraries = (*ours, *map(sysconfig.get_path, ("stdlib", "purelib")))
    frames = traceback.extract_tb(error.__traceback__)[::-1]
    frame = next((one for one in frames if not one.filename.startswith(libraries)), frames[0])
    is_ours = frame.filename.startswith(ours)
    return "" if is_ours else f" ({Path(frame.filename).name}, line {frame.lineno})"


@dataclass(frozen=True)
class _Limit:
    seconds: float
    rank: int
    abort: Callable[[Exception], None]


class _Overdue(BaseException):
    """It passes a loop of retries that catches `Exception`."""


_limits: list[_Limit] = []


@contextmanager
def hangs_limited(seconds: float, rank: int, abort: Callable[[Exception], None]) -> Iterator[None]:
    """`abort` must end the process. Another thread calls it if a call cannot be interrupted."""
    _limits.append(_Limit(seconds, rank, abort))
    try:
        yield
    finally:
        _limits.pop()


def call_with_limit(flag: str, call: Callable[[], Any]) -> Any:
    """Tries an exception in the call, then `abort`, and last faulthandler, which needs no GIL."""
    if not _limits:
        return call()
    limit, thread, own = _limits[-1], threading.get_ident(), sys._getframe()
    seconds = max(0.7 * limit.seconds, limit.seconds - 15)

    def failure(frame: FrameType | None) -> RunError:
        frames = takewhile(lambda entry: entry[0] is not own, traceback.walk_stack(frame))
        stack = "".join(reversed(traceback.StackSummary.extract(frames).format()[:-1]))
        return RunError(
            f"rank {limit.rank} hangs in {flag}, which has not returned for {seconds:.0f} s "
            f"(--distributed-timeout-minutes). It is at:\n{stack.rstrip()}"
        )

    def interrupt(_: int, frame: FrameType | None) -> None:
        raise _Overdue(failure(frame))

    def abort() -> None:
        faulthandler.cancel_dump_traceback_later()
        limit.abort(failure(sys._current_frames()[thread]))

    with ExitStack() as undo:
        timer = threading.Timer((seconds + limit.seconds) / 2, abort)
        timer.start()
        undo.callback(timer.cancel)
        faulthandler.dump_traceback_later(limit.seconds, file=_STDERR, exit=True)
        undo.callback(faulthandler.cancel_dump_traceback_later)
        is_free = signal.getsignal(signal.SIGALRM) is signal.SIG_DFL
        if is_free and threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt))
            undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            return call()
        except _Overdue as overdue:
            raise overdue.args[0] from None
