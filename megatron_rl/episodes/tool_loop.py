"""Plays an episode with tools, with an environment, or with both."""

import asyncio
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from megatron_rl.episodes.argument_types import ToolParameters
from megatron_rl.episodes.host import Toolkit
from megatron_rl.episodes.results import Shown
from megatron_rl.episodes.transcript import EpisodeFailure, LimitReached, Reply, Transcript
from megatron_rl.record import EpisodeResult
from megatron_rl.rows.image_marks import with_marks
from megatron_rl.rows.images import read_image
from megatron_rl.rows.messages import Message, as_turn, tool_names
from megatron_rl.samples import as_messages
from megatron_rl.util.text import excerpt
from megatron_rl.workers.pool import Session, WorkerPool
from megatron_rl.workers.wire import JobResult
from megatron_rl.workers.worker import Disturbed, TimeLimit


class ToolLoop:
    """The model speaks, its calls run, and it speaks again, until a turn has no call.

    `session` is the environment's. `isolated_calls` bounds the calls that have their own worker.
    """

    def __init__(
        self,
        transcript: Transcript,
        toolkit: Toolkit,
        session: Session,
        pool: WorkerPool,
        isolated_calls: asyncio.Semaphore,
    ) -> None:
        self._transcript, self._toolkit = transcript, toolkit
        self._environment, self._pool, self._isolated_calls = session, pool, isolated_calls
        self._config = transcript.setup.config
        self._options = {"tools": toolkit.schemas} | transcript.row_options
        self._seconds_left = self._config.episode_timeout
        self._in_order = asyncio.Lock()

    async def play(self, *, saves_environment: bool) -> EpisodeResult:
        messages = list(as_messages(self._transcript.prompt.prompt))
        if self._toolkit.name:
            content = messages[-1]["content"] + await self._reset()
            messages[-1] = messages[-1] | {"content": content}
        await self._converse(messages)
        if not self._toolkit.name:
            return EpisodeResult()
        score, state = await self._must("get_reward()", "finish", saves_environment)
        if score.failure:
            raise EpisodeFailure(f"get_reward() {score.failure}")
        return EpisodeResult(reward=score.reward, environment=state)

    async def _converse(self, messages: list[Message]) -> None:
        transcript = self._transcript
        while True:
            try:
                reply = await transcript.reply(messages, self._options)
            except LimitReached as limit:
                if transcript.segments:
                    return
                raise EpisodeFailure(f"before its first turn, {limit}") from None
            if not (reply.problem or "tool_calls" in reply.message):
                return
            # Nobody would see these results, but an environment's reward may rest on the calls.
            if transcript.has_turns_left or self._toolkit.name:
                messages += [reply.message, *await self._observations(reply)]

    async def _reset(self) -> str:
        prompt = self._transcript.prompt
        row = {"prompt": prompt.prompt, **prompt.metadata}
        seed, max_characters = self._transcript.task_seed, self._transcript.setup.max_characters()
        job = ("reset", row, prompt.images, seed, max_characters)
        return self._as_text(await self._must("reset()", *job))

    def _as_text(self, shown: Shown) -> str:
        """Gives the transcript any images, and returns the text with their marks."""
        if isinstance(shown, str):
            return shown
        (message,), images = with_marks([as_turn("tool", shown)], read_image)
        self._transcript.add_images(images)
        return message["content"]

    async def _observations(self, reply: Reply) -> list[Message]:
        if reply.problem:
            error = _error(f"The tool call cannot be read: {reply.problem}.")
            return [{"role": "tool", "tool_call_id": "call00000", **error}]
        calls = reply.message["tool_calls"]
        # Every call ends before a failure is raised, so none outlives its episode.
        results = await asyncio.gather(
            *(self._call(number, **call["function"]) for number, call in enumerate(calls)),
            return_exceptions=True,
        )
        observations = []
        for call, result in zip(calls, results, strict=True):
            if isinstance(result, BaseException):
                raise result
            origin = {"name": call["function"]["name"], "tool_call_id": call["id"]}
            observations.append({"role": "tool", **origin, **result})
        return observations

    async def _call(self, number: int, name: str, arguments: Mapping[str, Any]) -> Message:
        if name not in (offered := tool_names(self._options["tools"])):
            return _error(f"There is no tool {name!r}. The tools are {', '.join(offered)}.")
        if name not in self._toolkit.tool_names:
            raise EpisodeFailure(f"the row offers the tool {name!r}, which the run does not have")
        if misfit := ToolParameters(name, self._options["tools"]).misfit(arguments):
            self._transcript.counts["tool_errors"] += 1
            return _error(f"The tool was not called: {misfit}.")
        limit = self._config.tool_timeout
        max_characters = self._transcript.setup.max_characters(self._config.max_tool_response_len)
        job = ("call", name, arguments, max_characters)
        if name in self._toolkit.methods:
            async with nullcontext() if self._toolkit.methods[name] else self._in_order:
                answer = await self._ask(self._environment, limit, *job)
        else:
            ask = partial(self._ask_function, limit, *job)
            answer = await self._transcript.log.result(number, ask)
        if answer.is_unscorable:
            raise EpisodeFailure.of(f"the tool {name}", answer)
        if not (answer.error or answer.is_late):
            return {"content": self._as_text(answer.value)}
        cause = answer.error or f"The tool gave no result within {limit:g} s."
        self._transcript.counts["tool_errors"] += 1
        self._transcript.setup.note_once(
            f"tool {name}",
            f"the tool {name} failed, which the model is told and rollout/tool_errors counts: "
            f"{excerpt(cause, 300)}{answer.place}",
        )
        return _error(cause)

    async def _must(self, what: str, method: str, *arguments: Any) -> Any:
        answer = await self._ask(self._environment, self._seconds_left, method, *arguments)
        if answer.error:
            raise EpisodeFailure.of(what, answer)
        return answer.value

    async def _ask_function(self, limit: float, method: str, *arguments: Any) -> JobResult:
        """A function keeps no state of the episode's, so only its call has to run again."""
        try:
            with Session(self._pool) as session:
                return await self._ask(session, limit, method, *arguments)
        except Disturbed:
            async with self._isolated_calls:
                with Session(self._pool, is_alone=True) as session:
                    return await self._ask(session, limit, method, *arguments)

    async def _ask(self, session: Session, limit: float, method: str, *arguments: Any) -> JobResult:
        """Only the try that counts is charged to the episode, and not what others' faults cost."""
        left = self._seconds_left
        answer = await session.ask(method, *arguments, limit=TimeLimit(min(limit, left)))
        # Calls that run together started with the same time left, so the longest one counts.
        self._seconds_left = min(self._seconds_left, left - answer.seconds)
        if answer.is_late and left <= limit:
            seconds = self._config.episode_timeout
            cause = f"the episode was stopped after {seconds:g} s (--episode-timeout)"
            raise EpisodeFailure(cause, "limit")
        return answer


def _error(cause: str) -> Message:
    """Its text is as TRL writes it, so that prompts which were tuned there carry over."""
    return {"content": str({"error": cause}), "is_error": True}
