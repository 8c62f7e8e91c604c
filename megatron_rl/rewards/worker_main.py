"""The process in which a user's reward function runs, on its main thread."""

import asyncio
import inspect
import math
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from megatron_rl.rewards.dialects import BATCHED, RewardFunction
from megatron_rl.samples import Sample
from megatron_rl.text import excerpt
from megatron_rl.user_code import describe_error, load_named


def serve(pipe: Connection) -> None:
    """Answers with the function's dialect and columns, then with a list of outcomes a request.

    An outcome is a number, None for an abstention, or the text of a failure.
    """
    threading.Thread(target=_die_with_parent, daemon=True).start()
    path, dialect, settings = pipe.recv()
    try:
        reward = RewardFunction.of(load_named(path), dialect, settings)
    except BaseException as error:
        pipe.send(describe_error(error))
        return
    pipe.send((reward.dialect, reward.columns))
    # One for all calls, since a client session belongs to its loop.
    loop = asyncio.new_event_loop()
    while True:
        samples = pipe.recv()
        try:
            result = reward.call(samples)
            result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
            outcomes = _outcomes(result, samples, reward.dialect in BATCHED)
        except BaseException as error:
            outcomes = [describe_error(error)] * len(samples)
        signal.alarm(0)  # One that the function left set would fall on a later sample.
        pipe.send(outcomes)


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


def _die_with_parent() -> None:
    os.read(0, 1)  # The parent never writes, so this returns when it is gone.
    _end_process_group()


def _end_process_group() -> None:
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # The run is over.
        serve(Connection(int(sys.argv[1])))
    _end_process_group()
