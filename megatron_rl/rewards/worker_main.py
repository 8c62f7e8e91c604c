"""The process in which a user's reward function runs, on its main thread."""

import asyncio
import importlib.util
import inspect
import math
import os
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from megatron_rl.rewards.dialects import BATCHED, RewardFunction
from megatron_rl.samples import Sample
from megatron_rl.text import excerpt


def serve(pipe: Connection) -> None:
    """Answers with the function's dialect and columns, then with a list of outcomes a request.

    An outcome is a number, None for an abstention, or the text of a failure.
    """
    threading.Thread(target=_die_with_parent, daemon=True).start()
    path, dialect, settings = pipe.recv()
    try:
        reward = RewardFunction.of(_load(path), dialect, settings)
    except BaseException as error:
        pipe.send(_describe(error))
        return
    pipe.send((reward.dialect, reward.columns))
    loop = (
        asyncio.new_event_loop()
    )  # One for all calls, since a client session belongs to its loop.
    while True:
        samples = pipe.recv()
        try:
            result = reward.call(samples)
            result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
            outcomes = _outcomes(result, samples, reward.dialect in BATCHED)
        except BaseException as error:
            outcomes = [_describe(error)] * len(samples)
        signal.alarm(0)  # One that the function left set would fall on a later sample.
        pipe.send(outcomes)


def _load(path: str) -> Any:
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


def _outcomes(result: Any, samples: Sequence[Sample], is_batched: bool) -> list[float | str | None]:
    if not is_batched:
        return [_number(result["score"] if isinstance(result, dict) else result)]
    if not hasattr(result, "__len__") or isinstance(result, str | dict):
        return [f"returned {excerpt(repr(result), 60)}, not a list"] * len(samples)
    if len(result) != len(samples):
        return [f"returned {len(result)} rewards for {len(samples)} samples"] * len(samples)
    return [None if value is None else _number(value) for value in result]


def _number(value: Any) -> float | str:
    if hasattr(value, "__float__") and math.isfinite(float(value)):
        return float(value)
    return f"returned {excerpt(repr(value), 60)}, not a finite number"


def _describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = frame.filename.startswith((str(Path(__file__).parent), "<frozen"))
    place = "" if is_ours else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return excerpt(f"{type(error).__name__}: {error}", 300) + place


def _die_with_parent() -> None:
    os.read(0, 1)  # The parent never writes, so this returns when it is gone.
    _end_process_group()


def _end_process_group() -> None:
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # The run is over.
        serve(Connection(int(sys.argv[1])))
    _end_process_group()
