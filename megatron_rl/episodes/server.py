"""Plays an episode by letting the user's agent talk to an HTTP server.

The server listens on loopback, and each episode has its own URL.
"""

import asyncio
import json
import math
import resource
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from aiohttp import web

from megatron_rl.episodes.apis.anthropic import AnthropicMessages
from megatron_rl.episodes.apis.base import FULL_CONTEXT, Api, TurnRequest, model_list, objects
from megatron_rl.episodes.apis.chat import ChatCompletions
from megatron_rl.episodes.apis.responses import Responses
from megatron_rl.episodes.keep_alive import PatientAnswer
from megatron_rl.episodes.transcript import EpisodeFailure, LimitReached, Overrun, Reply, Transcript
from megatron_rl.errors import InputError
from megatron_rl.record import EpisodeResult
from megatron_rl.rewards.graders import label_text
from megatron_rl.rows.columns import column_name
from megatron_rl.util.text import excerpt
from megatron_rl.workers.pool import Session
from megatron_rl.workers.worker import TimeLimit

MAX_REQUEST_BYTES = 64 * 2**20

# An agent is stuck once it is refused so often in a row, or a few times and for a while. Fewer may
# be requests that it sent at once, or tries at a last answer.
_MANY_REFUSALS, _FEW_REFUSALS, _REFUSED_SECONDS = 64, 4, 5
_AMPLE_FILES = 2**16
_SPARE_FILES, _FILES_AN_AGENT = 256, 4  # Its connection, and perhaps an event loop of its own.

_APIS: dict[str, type[Api]] = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": AnthropicMessages,
}
_SERVED = f"a running episode's URL serves POST /{', /'.join(_APIS)}, and GET /models"

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@dataclass
class _AgentEpisode:
    transcript: Transcript
    apis: dict[str, Api] = field(default_factory=lambda: {k: api() for k, api in _APIS.items()})
    one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)
    # Replies that came after their client had given up, by the request's body.
    undelivered: dict[bytes, Reply] = field(default_factory=dict)
    is_stuck: asyncio.Future[None] = field(default_factory=asyncio.Future)
    refusals: list[tuple[float, int]] = field(default_factory=list)  # Times, and requests' sizes.
    fault: Exception | None = None

    @contextmanager
    def keeping_faults(self) -> Iterator[None]:
        """One of our own must end the run, or the model would be trained against for it."""
        try:
            yield
        except InputError:
            raise
        except Exception as fault:
            self.fault = self.fault or fault
            self._give_up()
            raise web.HTTPInternalServerError from None

    def count_refusal(self, size: int) -> None:
        """An agent that shortens its messages may yet get them to fit."""
        if self.transcript.has_turns_left and all(size < other for _, other in self.refusals):
            self.refusals.clear()
        self.refusals.append((time.monotonic(), size))
        is_long = self.refusals[-1][0] - self.refusals[0][0] >= _REFUSED_SECONDS
        most = _FEW_REFUSALS if is_long else _MANY_REFUSALS
        if len(self.refusals) >= most:
            self._give_up()

    def _give_up(self) -> None:
        if not self.is_stuck.done():
            self.is_stuck.set_result(None)


def make_room_for_agents(wanted: int) -> int:
    """Raises the limit on open files, for the workers too, and returns how many agents fit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    ample = _AMPLE_FILES if hard == resource.RLIM_INFINITY else min(hard, _AMPLE_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, ample), hard))
        soft = max(soft, ample)
    return max(1, min(wanted, (soft - _SPARE_FILES) // _FILES_AN_AGENT))


class AgentServer:
    """Its methods run on the episodes' event loop. It starts with the first episode."""

    def __init__(self) -> None:
        application = web.Application(
            client_max_size=MAX_REQUEST_BYTES, middlewares=[_shape_errors]
        )
        for base in ("/{token}", "/{token}/v1"):
            application.router.add_post(f"{base}/{{api:{'|'.join(_APIS)}}}", self._answer)
            application.router.add_get(f"{base}/models", self._list_models)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
        self._starting = asyncio.Lock()
        self._episodes: dict[str, _AgentEpisode] = {}

    @asynccontextmanager
    async def serving(
        self, transcript: Transcript
    ) -> AsyncIterator[tuple[str, asyncio.Future[None]]]:
        """Gives the episode's base URL, which answers only inside this context, and a future that
        is done once the agent keeps asking past a limit.
        """
        async with self._starting:
            if not self._runner.addresses:
                await self._runner.setup()
                await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        token = secrets.token_urlsafe(24)
        episode = self._episodes[token] = _AgentEpisode(transcript)
        try:
            yield f"http://127.0.0.1:{self._runner.addresses[0][1]}/{token}", episode.is_stuck
        finally:
            del self._episodes[token]
        if episode.fault:
            raise episode.fault

    async def close(self) -> None:
        if self._runner.addresses:
            await self._runner.cleanup()

    def _episode(self, http: web.Request) -> _AgentEpisode:
        if (episode := self._episodes.get(http.match_info["token"])) is None:
            raise web.HTTPNotFound
        return episode

    async def _list_models(self, http: web.Request) -> web.StreamResponse:
        limit = self._episode(http).transcript.setup.context_limit
        return web.json_response(model_list(None if limit == math.inf else int(limit)))

    async def _answer(self, http: web.Request) -> web.StreamResponse:
        episode = self._episode(http)
        if (http.content_length or 0) > MAX_REQUEST_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, http.content_length or 0)
        content = await http.read()
        try:
            if not isinstance(body := json.loads(content), dict):
                raise InputError("the request must be a JSON object")
            request = episode.apis[http.match_info["api"]].read(*objects([body], "the request"))
        except InputError:
            raise
        except (ValueError, RecursionError):
            raise InputError("the request is not valid JSON") from None
        if episode.one_at_a_time.locked():
            episode.transcript.setup.note_once(
                "requests at once",
                "an agent sent a request before its last was answered; they are answered as they "
                "arrive, so the order of its segments, and which is last, may depend on timing",
            )
        with episode.keeping_faults():
            return await _respond(episode, http, content, request)


async def _respond(
    episode: _AgentEpisode, http: web.Request, content: bytes, request: TurnRequest
) -> web.StreamResponse:
    transcript, answer = episode.transcript, PatientAnswer(http, bool(request.body.get("stream")))
    # An SDK that has timed out asks again, and must get the turn that is already trained on.
    async with answer.holding(episode.one_at_a_time):
        try:
            reply = episode.undelivered.pop(content, None) or await _reply(request, transcript)
        except LimitReached as limit:
            episode.count_refusal(len(content))
            return _over_limit(http, limit, transcript)
        episode.refusals.clear()
        if http.transport is None or http.transport.is_closing():
            episode.undelivered[content] = reply
    api = episode.apis[http.match_info["api"]]
    whole = api.answer(request, reply, transcript.setup.codec)
    is_stream = request.body.get("stream")
    return await answer.finish(
        "".join(api.events(request, whole)) if is_stream else json.dumps(whole)
    )


async def _reply(request: TurnRequest, transcript: Transcript) -> Reply:
    setup = transcript.setup
    if request.options["tools"]:
        setup.parser.check_reads_calls()
    for name, value in request.overruled(setup.sampling).items():
        setup.note_once(
            f"request {name}",
            f"the agent asks for {excerpt(name, 40)} {excerpt(value, 60)}, which is "
            "not applied: every reply is sampled with the run's own settings",
        )
    if request.has_schema:
        setup.note_once(
            "request schema",
            "the agent asks for JSON of a schema, which is added to its first message; the model "
            "is not held to it",
        )
    transcript.add_images(request.images)
    options = transcript.row_options | request.options
    return await transcript.reply(request.messages, options, request.settings)


@web.middleware
async def _shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except InputError as error:
        return _error(request, HTTPStatus.BAD_REQUEST, str(error))
    except web.HTTPRequestEntityTooLarge as error:
        message = f"a request may have at most {MAX_REQUEST_BYTES >> 20} MB"
        return _error(request, error.status, message)
    except web.HTTPException as error:
        return _error(request, error.status, _SERVED)


def _over_limit(http: web.Request, limit: LimitReached, transcript: Transcript) -> web.Response:
    """SDKs search the message: LiteLLM for OpenAI's opening words, and LangChain for the code."""
    tokens, code = transcript.setup.context_limit, FULL_CONTEXT
    message = f"This model's maximum context length is {tokens} tokens. Here {limit} ({code})."
    return _error(http, HTTPStatus.BAD_REQUEST, message, code)


def _error(http: web.Request, status: int, message: str, code: str | None = None) -> web.Response:
    api = _APIS.get(http.match_info.get("api", ""), ChatCompletions)()
    return web.json_response(api.error(message, code), status=status)


async def play_agent(
    transcript: Transcript, session: Session, server: AgentServer
) -> EpisodeResult:
    seconds = transcript.setup.config.episode_timeout
    async with server.serving(transcript) as (base_url, is_stuck):
        limit = TimeLimit(seconds, lambda: transcript.generating_seconds, is_stuck)
        arguments = _arguments(transcript) | {"base_url": base_url}
        answer = await session.ask("play", arguments, transcript.prompt.images, limit=limit)
    if answer.is_unscorable:
        raise EpisodeFailure.of("the agent", answer)
    told = transcript.limit_reached or (transcript.is_truncated and "its turn was cut short")
    if is_stuck.done() or (answer.error and told):
        # An SDK raises when it is told of a limit, and few agents expect that.
        ending = "kept asking" if is_stuck.done() else f"raised{answer.place}"
        cause = f"the agent {ending} after it was told that {told}"
        raise Overrun(cause, "limit") if transcript.segments else EpisodeFailure(cause)
    if answer.is_late:
        cause = f"the agent was stopped after {seconds:g} s (--episode-timeout)"
        raise EpisodeFailure(cause, "limit")
    if answer.error:
        raise EpisodeFailure.of("the agent", answer)
    score, returned, answers_with_label, answer_class = answer.value
    if score.failure:
        raise EpisodeFailure(f"as its reward, the agent {score.failure}")
    if not transcript.segments:
        raise EpisodeFailure("the agent got no reply from its base_url, so nothing was sampled")
    return EpisodeResult(
        reward=score.reward,
        metadata=_additions(transcript, returned),
        answer=_as_text(returned["answer"]) if "answer" in returned else None,
        answers_with_label=answers_with_label,
        answer_class=answer_class,
    )


def _as_text(answer: Any) -> str:
    if isinstance(answer, str | None):
        return answer or ""
    return label_text(answer) or json.dumps(answer, ensure_ascii=False)


def _additions(transcript: Transcript, returned: dict[str, Any]) -> dict[str, Any]:
    """A column of the row is never replaced, or a reward could compare the model with itself."""
    row = transcript.prompt.metadata
    columns = {column_name(name): value for name, value in row.items()}
    additions = {}
    for name, value in returned.items():
        if column_name(name) not in columns:
            additions[name] = value
        elif name != "answer" and repr(value) != repr(columns[column_name(name)]):
            transcript.setup.note_once(
                f"column {name}",
                f"the agent returns {excerpt(repr(name), 60)}, which its row has too; the row's "
                "value stands, so rename the agent's if a reward needs it",
            )
    # miles's reward functions see only this column, and there the agent's result joins it.
    if isinstance(nested := row.get("metadata"), Mapping):
        additions["metadata"] = {**nested, **returned}
    return additions


def _arguments(transcript: Transcript) -> dict[str, Any]:
    prompt, sampling = transcript.prompt, transcript.setup.sampling
    nested = prompt.metadata.get("metadata")  # miles's data has its metadata in one column.
    return {
        "prompt": prompt.prompt,
        "request_kwargs": {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p or 1.0,
            "max_tokens": sampling.max_new_tokens,
        },
        "metadata": {**prompt.metadata, **(nested if isinstance(nested, Mapping) else {})},
        "label": prompt.label,
        "seed": transcript.task_seed,
    }
