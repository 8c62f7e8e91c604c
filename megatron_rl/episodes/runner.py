"""Runs episodes on a thread of their own, so that generation never waits for one."""

import asyncio
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from megatron_rl.config import EpisodeConfig
from megatron_rl.episodes.feed import EpisodeFeed
from megatron_rl.episodes.history import EpisodeSegment
from megatron_rl.episodes.host import EpisodeHost, Toolkit, UserCode
from megatron_rl.episodes.log import Diverged, EpisodeLog
from megatron_rl.episodes.parser import TurnParser
from megatron_rl.episodes.renderer import Renderer
from megatron_rl.episodes.request_queue import RequestQueue
from megatron_rl.episodes.server import AgentServer, make_room_for_agents, play_agent
from megatron_rl.episodes.tool_loop import ToolLoop
from megatron_rl.episodes.transcript import EpisodeFailure, EpisodeSetup, Overrun, Transcript
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import LengthLimit
from megatron_rl.record import LOSS_MASK, ROLLOUT_LOG_PROBS, TURNS, EpisodeResult, Record
from megatron_rl.rewards.outcomes import outcome_of
from megatron_rl.runtime.device import environment_with_own_gpu
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import FAILURE_KEY, Sample, SampleMixin, SamplingParams, as_messages
from megatron_rl.workers.pool import NotRestored, Session, WorkerPool
from megatron_rl.workers.worker import Disturbed, LoadError

_NOT_RESTORED = (
    "a call ended the environment's worker, or ran past --tool-timeout, and in a new worker the "
    "environment did not give the same results again"
)
_DIVERGED = (
    "given its saved turns again, an episode did not go as it had, so it starts again; "
    "rollout/episode_restarts counts such episodes"
)


@dataclass(frozen=True)
class _IsolationLimits:
    """Bounds how many episodes and tool calls may rerun in workers of their own, after a shared
    worker was lost. Calls have a separate limit, since rerunning episodes may be waiting for them.
    """

    episodes: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(32))
    calls: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(16))


class EpisodeRunner:
    """Every generating rank has one. It starts nothing until its rank has an episode to run."""

    def __init__(
        self,
        code: UserCode,
        config: EpisodeConfig,
        *,
        system_prompt: str | None = None,
        note: Callable[[str], None] = print,
    ) -> None:
        self.saves_environments = False  # Only for reward functions that may ask for them.
        self._code, self._config = code, config
        self._system_prompt, self._note = system_prompt, note
        self._noted: set[str] = set()
        self._toolkit: Toolkit | None = None
        self._text_tools: dict[Codec, tuple[Renderer, TurnParser]] = {}
        self._pool = _workers(code, config)
        self._server = AgentServer()

    def with_own_workers(self) -> "EpisodeRunner":
        """Returns a runner whose episodes share no lock or limit of the user's with this one's."""
        other = copy(self)
        other._pool, other._server = _workers(self._code, self._config), AgentServer()
        return other

    def describe(self, ranks: Ranks, root: int = 0) -> Toolkit:
        """Collective. One rank loads the user's code, in a worker, and tells the others."""
        if self._toolkit is None:
            found = ranks.agree_on(lambda: self._load() if ranks.rank == root else None)
            self._toolkit = ranks.broadcast(found, root)
        assert self._toolkit
        return self._toolkit

    def parser(self, codec: Codec) -> TurnParser:
        """Refuses a chat template under which the tools could not work."""
        if codec not in self._text_tools:
            parser = TurnParser(codec, self._config.tool_call_parser)
            if not self._code.agent:
                parser.check_reads_calls()
            self._text_tools[codec] = Renderer(codec), parser
        return self._text_tools[codec][1]

    def context_limit(self, model: LengthLimit) -> float:
        if (limit := self._config.rollout_max_context_len or model.tokens) > model.tokens:
            raise InputError(f"--rollout-max-context-len {limit} is above {model}")
        return limit

    def check_fits(self, check: Callable[[int, int], None], model: LengthLimit) -> None:
        """`check` is the generator's. An episode at its limit must fit in the cache alone."""
        if (limit := self.context_limit(model)) == math.inf:
            return
        try:
            # No split between the two takes more pages than the first, or more windows' pages.
            for prompt in (2, int(limit) // 2):
                check(prompt, int(limit) - prompt)
        except InputError as error:
            raise InputError(
                f"an episode may grow to {limit} tokens, which --rollout-max-context-len can "
                f"lower: {error}"
            ) from None

    @contextmanager
    def closing_on_failure(self, feed: EpisodeFeed) -> Iterator[EpisodeFeed]:
        try:
            yield feed
        except BaseException:
            feed.cancel()
            self.close()
            raise

    def open_feed(
        self,
        sampling: SamplingParams,
        codec: Codec,
        replica: Ranks,
        most_live: int,
        model: LengthLimit,
        *,
        in_step: bool = False,
        counts_ticks: bool = False,
    ) -> EpisodeFeed:
        """With `in_step`, episodes take their turns together, whatever their settings say."""
        setup = EpisodeSetup(
            config=replace(self._config, lockstep_episodes=True) if in_step else self._config,
            sampling=sampling,
            context_limit=self.context_limit(model),
            codec=codec,
            parser=self.parser(codec),
            renderer=self._text_tools[codec][0],
            note_once=self._note_once,
        )
        play, has_agents = partial(self._play, setup, _IsolationLimits()), bool(self._code.agent)
        most_live = make_room_for_agents(most_live) if has_agents else most_live
        self._pool.allow_starts()
        return EpisodeFeed(
            setup,
            replica,
            most_live,
            play,
            self._pool.submit,
            has_agents=has_agents,
            counts_ticks=counts_ticks,
        )

    def close(self) -> None:
        """Ends the workers and the server. They start again if another episode needs them."""
        server, self._server = self._server, AgentServer()
        self._pool.close(also=server.close)

    def _load(self) -> Toolkit:
        if self._code.agent:
            make_room_for_agents(1)  # The worker that starts here inherits the limit.
        try:
            return self._pool.describe_code()
        except LoadError as failure:
            code = (*self._code.tools, self._code.environment, self._code.agent)
            names = (getattr(one, "__name__", str(one)) for one in code if one)
            raise InputError(f"cannot load {', '.join(names)}: {failure}") from None

    async def _play(
        self,
        setup: EpisodeSetup,
        limits: _IsolationLimits,
        row: Sample,
        queue: RequestQueue,
        order: int,
        log: EpisodeLog,
    ) -> Record:
        """An episode that is disturbed begins again alone, where nothing can disturb it."""
        (prompt,) = SampleMixin.with_system_prompt([row], self._system_prompt)

        async def attempt(*, is_alone: bool) -> Record:
            transcript = Transcript(prompt, setup, queue, order, log)
            transcript.counts.update(["episode_restarts"] * log.restarts)
            return await self._attempt(
                row, transcript, Session(self._pool, is_alone=is_alone), limits
            )

        try:
            try:
                return await attempt(is_alone=False)
            except Diverged:
                self._note_once("diverged", _DIVERGED)
                log.clear()
                return await attempt(is_alone=False)
        except Disturbed:
            log.rewind()
        waits = int(limits.episodes.locked())
        queue.count_queued(waits)
        async with limits.episodes:
            queue.count_queued(-waits)
            return await attempt(is_alone=True)

    async def _attempt(
        self, row: Sample, transcript: Transcript, session: Session, limits: _IsolationLimits
    ) -> Record:
        assert self._toolkit
        result, failure = EpisodeResult(), None
        try:
            with session:
                if self._code.agent:
                    result = await play_agent(transcript, session, self._server)
                else:
                    loop = ToolLoop(transcript, self._toolkit, session, self._pool, limits.calls)
                    result = await loop.play(saves_environment=self.saves_environments)
        except (Disturbed, Diverged):
            await transcript.close()
            raise
        except EpisodeFailure as error:
            failure = error.with_traceback(None)
        except NotRestored:
            failure = EpisodeFailure(_NOT_RESTORED)
        except (InputError, LoadError) as error:
            failure = EpisodeFailure(str(error))
        await transcript.close()
        transcript.log.check_used_up()
        return episode_record(row, transcript, result, failure)

    def _note_once(self, topic: str, text: str) -> None:
        if topic not in self._noted:
            self._noted.add(topic)
            self._note(text)


def _workers(code: UserCode, config: EpisodeConfig) -> WorkerPool:
    return WorkerPool(partial(EpisodeHost, code), config.episode_workers, _environment(code))


def _environment(code: UserCode) -> dict[str, str]:
    environment = environment_with_own_gpu()
    # A cluster's proxy cannot reach this machine's loopback, and must not see an episode's URL.
    exempt = environment.get("no_proxy") or environment.get("NO_PROXY")
    exempt = exempt if exempt == "*" else ",".join(filter(None, (exempt, "127.0.0.1")))
    environment |= {"no_proxy": exempt, "NO_PROXY": exempt}
    # OpenAI's Agents SDK would upload each episode, whichever server it talks to.
    environment.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "true")
    if not all(isinstance(one, str | None) for one in (*code.tools, code.environment, code.agent)):
        # A pickled function names its module, which the worker must find as this process did.
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return environment


def episode_record(
    row: Sample, transcript: Transcript, result: EpisodeResult, failure: EpisodeFailure | None
) -> Record:
    """`row` is the sample that was drawn, without the run's system prompt."""
    info = Sample(prompt=row.prompt, index=row.index, group_index=row.group_index, task=row.task)
    info = replace(info, images=row.images)

    def record_of(segment: EpisodeSegment, number: int) -> Record:
        text = transcript.setup.codec.decode_response(segment.record.response.tolist())
        own = replace(info, response=text, messages=segment.messages, segment=number)
        columns = dict(segment.record.columns)
        if len(transcript.segments) == 1:  # Its tokens are in the order of their turns.
            columns.pop(TURNS, None)
        return replace(segment.record, columns=columns, info=own)

    segments = [record_of(segment, number) for number, segment in enumerate(transcript.segments)]
    has_failed = failure is not None and not isinstance(failure, Overrun)
    counts = {"episodes": 1, "segments": len(segments), "failures": int(has_failed)}
    result = replace(
        result,
        metadata={FAILURE_KEY: str(failure)} if has_failed else result.metadata,
        counts=counts | transcript.counts,
        fault=failure.fault if failure else "error",
    )
    if (last := transcript.latest) and (len(segments) > 1 or last.opening):
        conversation = record_of(_conversation(transcript, last), transcript.segments.index(last))
        result = replace(result, conversation=conversation)
    if not segments:  # It failed before its first turn, and still has its place in the step.
        messages = as_messages(transcript.prompt.prompt)
        segments = [Record.of(replace(info, prompt_tokens=row.prompt_tokens, messages=messages))]
    is_truncated = transcript.is_truncated or transcript.limit_reached
    record = replace(Record.of_segments(segments), episode=result).with_info(
        label=row.label,
        metadata={**row.metadata, **result.metadata},
        finish_reason="failed" if has_failed else "length" if is_truncated else "stop",
        failure=None if failure is None else str(failure),
    )
    return record.with_info(outcome=outcome_of(record.info, failure.fault if failure else None))


def _conversation(transcript: Transcript, last: EpisodeSegment) -> EpisodeSegment:
    """Joins the last segment to the sampled turns that its prompt has in a rewritten form."""
    parts = [last]
    while earlier := transcript.history.last_in(parts[-1].asked):
        parts.append(earlier.segment.up_to(earlier.tokens, earlier.messages))
    whole = parts.pop()
    if whole.opening:  # Rewards read it as a part of the response.
        prompt = whole.record.prompt[: -len(whole.opening)]
        asked = Record.of_turn(prompt.tolist(), (), ()).with_columns(**{LOSS_MASK: np.int8(0)})
        whole = replace(whole, record=asked.followed_by(_response_after([], whole)))
    for part in reversed(parts):
        between = transcript.setup.renderer.after_turn(
            part.asked, len(whole.messages), part.options, transcript.trusted
        )
        record = whole.record.followed_by(_response_after(between, part))
        messages = whole.messages + part.messages[len(whole.messages) :]
        whole = replace(whole, record=record, messages=messages)
    return whole


def _response_after(between: list[int], segment: EpisodeSegment) -> Record:
    given = np.array([*between, *segment.opening], np.int32)
    columns = {name: segment.record.columns[name] for name in (LOSS_MASK, ROLLOUT_LOG_PROBS)}
    return Record(np.concatenate([given, segment.record.response]), len(given), columns)
