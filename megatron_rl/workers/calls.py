"""How a host calls the user's plain functions, beside the worker's event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

Result = tuple[Any, BaseException | None]

# What the current job has handed to threads. Those go on even if the job is cancelled.
thread_calls: ContextVar[list[Future[Result]]] = ContextVar("thread_calls")
main_thread_calls: asyncio.Queue[tuple[Callable[[], Any], asyncio.Future[Result]]] = asyncio.Queue()


async def on_thread(call: Callable[[], Any], thread: ThreadPoolExecutor | None = None) -> Result:
    """Its waiting holds up no other job."""
    future = (thread or ThreadPoolExecutor(1)).submit(caught, call)
    thread_calls.get().append(future)
    return await asyncio.wrap_future(future)


async def on_main_thread(call: Callable[[], Any]) -> Result:
    """The event loop stops meanwhile, so the call may use signals, or start a loop of its own."""
    result = asyncio.get_running_loop().create_future()
    main_thread_calls.put_nowait((call, result))
    return await result


def caught(call: Callable[[], Any]) -> Result:
    """An exception travels as a value, since a coroutine cannot raise a StopIteration."""
    try:
        return call(), None
    except BaseException as error:
        return None, error
