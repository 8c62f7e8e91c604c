"""The process in which a user's reward function runs, on its main thread."""

import asyncio
import inspect
import signal
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from megatron_rl.rewards.dialects import Call, call_function
from megatron_rl.rewards.functions import RewardFunction
from megatron_rl.rewards.outcomes import Outcome, read_batch, read_one
from megatron_rl.util.child import run_as_child
from megatron_rl.util.stalls import Stalls
from megatron_rl.util.user_code import describe_error, load_named

_FAIR_STALL = 0.1  # The share of a call's time limit that other calls may take from it.


def serve(pipe: Connection) -> None:
    """Answers with the function's description, and then with each call's outcomes as it ends."""
    spec = pipe.recv()
    # One loop serves all calls, since a client's session belongs to its loop.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        reward = RewardFunction(load_named(spec.path, registry="orms"), spec)
    except BaseException as error:
        pipe.send(describe_error(error))
        return
    pipe.send(reward.description)
    while True:
        calls, at_once, seconds = pipe.recv()
        if reward.description.is_async:
            loop.run_until_complete(_run_together(reward, calls, at_once, seconds, pipe))
        else:
            for place, call in calls:
                pipe.send((place, _run(reward, call, loop)))


def _run(reward: RewardFunction, call: Call, loop: asyncio.AbstractEventLoop) -> list[Outcome]:
    """No loop is running here, since a plain function may start one of its own."""
    try:
        result = call_function(reward, call)
        result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
        return _outcomes(reward, call, result)
    except BaseException as error:
        return [Outcome(failure=f"raised {describe_error(error)}")] * len(call.shown)
    finally:
        signal.alarm(0)  # One that the function left set would fall on a later sample.


async def _run_together(
    reward: RewardFunction,
    calls: Sequence[tuple[int, Call]],
    at_once: int,
    seconds: float,
    pipe: Connection,
) -> None:
    """Sends None for a call that may have run out of time by another's fault."""
    waiting, stalls = iter(calls), Stalls()
    at_once = min(at_once, len(calls))

    async def take_calls() -> None:
        for place, call in waiting:
            limit, stalled = asyncio.timeout(seconds), stalls.seconds
            outcomes = await _run_async(reward, call, limit, seconds)
            was_held_up = at_once > 1 and stalls.seconds - stalled > _FAIR_STALL * seconds
            pipe.send((place, None if limit.expired() and was_held_up else outcomes))

    watcher = asyncio.create_task(stalls.watch())
    await asyncio.gather(*(take_calls() for _ in range(at_once)))
    watcher.cancel()
    signal.alarm(0)


async def _run_async(
    reward: RewardFunction, call: Call, limit: asyncio.Timeout, seconds: float
) -> list[Outcome]:
    try:
        async with limit:
            return _outcomes(reward, call, await call_function(reward, call))
    except BaseException as error:
        stopped = f"was stopped after {seconds:g} s (--rm-timeout)"
        failure = stopped if limit.expired() else f"raised {describe_error(error)}"
        return [Outcome(failure=failure)] * len(call.shown)


def _outcomes(reward: RewardFunction, call: Call, result: Any) -> list[Outcome]:
    key = getattr(reward.args, "reward_key", None)
    if reward.is_batched:
        return read_batch(result, len(call.shown), call.logged, key)
    return [read_one(result, key)]


if __name__ == "__main__":
    run_as_child(lambda channel: serve(Connection(channel)))
