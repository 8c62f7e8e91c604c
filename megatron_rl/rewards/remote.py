"""`--rm-type remote_rm`: a server scores each sample. It runs in a worker, as a slime reward."""

import asyncio
import json
from functools import cache
from http import HTTPStatus
from typing import Any

import aiohttp

_PAUSES = (0.5, 2, 8)  # Seconds before each further try.


async def remote_rm(args: Any, sample: Any) -> Any:
    payload = {"prompt": sample.prompt, "response": sample.response, "label": sample.label}
    for pause in _PAUSES:
        try:
            return await _post(args.rm_url, payload)
        except aiohttp.ClientResponseError as error:
            if error.status < 500 and error.status != HTTPStatus.TOO_MANY_REQUESTS:
                raise
        except aiohttp.ClientConnectionError:
            pass
        await asyncio.sleep(pause)
    return await _post(args.rm_url, payload)


async def _post(url: str, payload: dict[str, Any]) -> Any:
    async with _session().post(url, json=payload, raise_for_status=True) as response:
        return await response.json(content_type=None)


@cache
def _session() -> aiohttp.ClientSession:
    """--rm-concurrency and --rm-timeout are the only limits."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        json_serialize=lambda value: json.dumps(value, default=str),
    )
