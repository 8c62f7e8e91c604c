"""`--rm-type remote_rm`: a server scores each sample. It runs in a worker, as a slime reward."""

import asyncio
import json
from functools import cache
from http import HTTPStatus
from typing import Any

import aiohttp

from megatron_rl.errors import Unscorable
from megatron_rl.rows.images import read_image

_PAUSES = (0.5, 2, 8)  # Seconds before each further try.
# These come from a gateway or a queue. With any other status, the grader has seen the sample.
_NOT_REACHED = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


async def remote_rm(args: Any, sample: Any) -> Any:
    payload = {"prompt": sample.prompt, "response": sample.response, "label": sample.label}
    if sample.multimodal_inputs:
        payload["images"] = [
            read_image(one).data_url() for one in sample.multimodal_inputs["images"]
        ]
    # A server that is down must be known as such before --rm-timeout counts against the sample.
    timeout = aiohttp.ClientTimeout(sock_connect=args.rm_timeout / 4)
    return await post(_session(), args.rm_url, "--rm-url", payload, timeout)


async def post(
    session: aiohttp.ClientSession,
    url: str,
    flag: str,
    payload: object,
    timeout: aiohttp.ClientTimeout,
) -> Any:
    """Returns the answer's JSON. Messages name the `flag`, since the URL may hold a key."""
    failure: Exception | None = None
    for pause in (0, *_PAUSES):
        try:
            await asyncio.sleep(pause)
            async with session.post(url, json=payload, timeout=timeout) as response:
                if response.ok:
                    return await response.json(content_type=None)
            kind = Unscorable if response.status in _NOT_REACHED else RuntimeError
            failure = kind(f"{flag} answered with the status {response.status}")
            if kind is RuntimeError and response.status < 500:
                break
        except aiohttp.ClientConnectionError as error:
            failure = Unscorable(f"{flag} cannot be reached ({type(error).__name__})")
        except asyncio.CancelledError:
            if not isinstance(failure, Unscorable):
                raise
            break
    assert failure
    raise failure


@cache
def _session() -> aiohttp.ClientSession:
    """--rm-concurrency and --rm-timeout are the only limits."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        json_serialize=lambda value: json.dumps(value, default=str),
    )
