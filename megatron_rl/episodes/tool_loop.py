"""Plays an episode with tools, with an environment, or with both."""

import asyncio
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from megatron_rl.episodes.transcript import LimitReached, Reply, Transcript
from megatron_rl.episodes.workers.pool import EpisodeFailure, Pool
from megatron_rl.episodes.workers.seat import Seat
from megatron_rl.episodes.workers.wire import Answer, Toolkit
from megatron_rl.rows.messages import Message, tool_names
from megatron_rl.samples import EpisodeOutcome, as_messages
from megatron_rl.util.text import excerpt


class ToolLoop:
    """The model speaks, its calls run, and it speaks again, until a turn has no call."""

    def __init__(self, transcript: Transcript, pool: Pool, toolkit: Toolkit) -> None:
        self._transcript, self._pool, self._toolkit = transcript, pool, toolkit
        self._config = transcript.rules.config
        self._options = {"tools": toolkit.schemas} | transcript.row_options
        self._seconds_left = self._config.episode_timeout
        self._environment, self._in_order = Seat(pool), asyncio.Lock()

    async def play(self, *, saves_environment: bool) -> EpisodeOutcome:
        with self._environment:
            messages = list(as_messages(self._transcript.prompt.prompt))
            if self._toolkit.name:
                content = messages[-1]["content"] + await self._reset()
                messages[-1] = messages[-1] | {"content": content}
            await self._converse(messages)
            if not self._toolkit.name:
                return EpisodeOutcome()
            outcome, state = await self._must("get_reward()", "finish", saves_environment)
        if outcome.failure:
            raise EpisodeFailure(f"get_reward() {outcome.failure}")
        return EpisodeOutcome(reward=outcome.reward, environment=state)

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
        return await self._must("reset()", "reset", row, self._transcript.task_seed)

    async def _observations(self, reply: Reply) -> list[Message]:
        if reply.problem:
            content = _error(f"The tool call cannot be read: {reply.problem}.")
            return [{"role": "tool", "tool_call_id": "call00000", "content": content}]
        calls = reply.message["tool_calls"]
        # Every call ends before a failure is raised, so none outlives its episode.
        results = await asyncio.gather(
            *(self._call(**call["function"]) for call in calls), return_exceptions=True
        )
        observations = []
        for call, result in zip(calls, results, strict=True):
            if isinstance(result, BaseException):
                raise result
            origin = {"name": call["function"]["name"], "tool_call_id": call["id"]}
            observations.append({"role": "tool", **origin, "content": result})
        return observations

    async def _call(self, name: str, arguments: Mapping[str, Any]) -> str:
        if name not in (offered := tool_names(self._options["tools"])):
            return _error(f"There is no tool {name!r}. The tools are {', '.join(offered)}.")
        if name not in self._toolkit.tool_names:
            raise EpisodeFailure(f"the row offers the tool {name!r}, which the run does not have")
        limit = self._config.tool_timeout
        if name in self._toolkit.methods:
            async with nullcontext() if self._toolkit.methods[name] else self._in_order:
                answer = await self._ask(self._environment, limit, "call", name, arguments)
        else:
            with Seat(self._pool) as seat:
                answer = await self._ask(seat, limit, "call", name, arguments)
        if not (answer.error or answer.is_late):
            return answer.value
        cause = answer.error or f"The tool gave no result within {limit:g} s."
        self._transcript.counts["tool_errors"] += 1
        self._transcript.rules.note_once(
            f"tool {name}",
            f"the tool {name} failed, which the model is told and rollout/tool_errors counts: "
            f"{excerpt(cause, 300)}{answer.place}",
        )
        return _error(cause)

    async def _must(self, what: str, method: str, *arguments: Any) -> Any:
        answer = await self._ask(self._environment, self._seconds_left, method, *arguments)
        if answer.error:
            raise EpisodeFailure(f"{what} failed: {excerpt(answer.error, 300)}{answer.place}")
        return answer.value

    async def _ask(self, seat: Seat, limit: float, method: str, *arguments: Any) -> Answer:
        """Only the try that counts is charged to the episode, and not what others' faults cost."""
        left = self._seconds_left
        answer = await seat.ask(method, *arguments, seconds=min(limit, left))
        # Calls that run together started with the same time left, so the longest one counts.
        self._seconds_left = min(self._seconds_left, left - answer.seconds)
        if answer.is_late and left <= limit:
            seconds = self._config.episode_timeout
            raise EpisodeFailure(f"it was stopped after {seconds:g} s (--episode-timeout)")
        return answer


def _error(cause: str) -> str:
    """Written as TRL writes it, so that prompts which were tuned there carry over."""
    return str({"error": cause})
