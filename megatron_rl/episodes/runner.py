"""Runs episodes on a thread of their own, so that generation never waits for one."""

import asyncio
import math
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from megatron_rl.config import EpisodeConfig
from megatron_rl.engine.feed import Requests
from megatron_rl.episodes.agent import play_agent
from megatron_rl.episodes.desk import Desk
from megatron_rl.episodes.feed import EpisodeFeed
from megatron_rl.episodes.parser import TurnParser
from megatron_rl.episodes.renderer import Renderer
from megatron_rl.episodes.samples import Played
from megatron_rl.episodes.server import Server
from megatron_rl.episodes.tool_loop import ToolLoop
from megatron_rl.episodes.transcript import Rules, Transcript
from megatron_rl.episodes.workers.pool import EpisodeFailure, Lost, Pool
from megatron_rl.episodes.workers.seat import Seat
from megatron_rl.episodes.workers.wire import Toolkit, UserCode
from megatron_rl.errors import InputError
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import LengthLimit
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import EpisodeOutcome, Sample, SampleMixin, SamplingParams
from megatron_rl.util.child import START_SECONDS
from megatron_rl.util.text import excerpt

T = TypeVar("T")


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
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pool, self._server = Pool(code, config.episode_workers), Server()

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
    def feed(
        self,
        requests: Requests,
        sampling: SamplingParams,
        codec: Codec,
        replica: Ranks,
        most_live: int,
        model: LengthLimit,
        *,
        in_step: bool = False,
    ) -> Iterator[EpisodeFeed]:
        """With `in_step`, episodes take their turns together, whatever their settings say."""
        rules = Rules(
            config=replace(self._config, lockstep_episodes=True) if in_step else self._config,
            sampling=sampling,
            context_limit=self.context_limit(model),
            codec=codec,
            parser=self.parser(codec),
            renderer=self._text_tools[codec][0],
            note_once=self._note_once,
        )
        play, has_agents = partial(self._play, rules), bool(self._code.agent)
        feed = EpisodeFeed(
            requests, rules, replica, most_live, play, self._start, has_agents=has_agents
        )
        try:
            yield feed
        except BaseException:
            feed.cancel()
            self.close()
            raise

    def close(self) -> None:
        """Ends the workers and the server. They start again if another episode needs them."""
        if (loop := self._loop) is None:
            return
        stopped = self._start(self._stop(self._server))
        stopped.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
        self._loop, self._server = None, Server()
        if threading.current_thread() is not self._thread:  # A finalizer runs on any thread.
            stopped.result()

    async def _stop(self, server: Server) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        self._pool.close()
        await server.close()

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(
                target=self._loop.run_forever, name="episodes", daemon=True
            )
            self._thread.start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _load(self) -> Toolkit:
        async def ask() -> Toolkit:
            with Seat(self._pool) as seat:
                answer = await seat.ask("describe", seconds=START_SECONDS)
            if answer.value is None:
                cause = excerpt(answer.error or f"it took over {START_SECONDS} s", 400)
                raise EpisodeFailure(cause + answer.place)
            return answer.value

        try:
            return self._start(ask()).result()
        except EpisodeFailure as failure:
            code = (*self._code.tools, self._code.environment, self._code.agent)
            names = (getattr(one, "__name__", str(one)) for one in code if one)
            raise InputError(f"cannot load {', '.join(names)}: {failure}") from None

    async def _play(self, rules: Rules, row: Sample, desk: Desk, order: int) -> Played:
        (prompt,) = SampleMixin.with_system_prompt([row], self._system_prompt)
        with Seat(self._pool) as seat:
            played: Played | None = None
            while played is None:
                transcript = Transcript(prompt, rules, desk, order)
                try:
                    played = Played(row, transcript, await self._outcome(transcript, seat))
                except (EpisodeFailure, InputError) as failure:
                    played = Played(row, transcript, EpisodeOutcome(), str(failure))
                except Lost:
                    pass  # An agent's state went with its worker, so it starts again.
                await transcript.close()
        return played

    async def _outcome(self, transcript: Transcript, seat: Seat) -> EpisodeOutcome:
        assert self._toolkit
        if self._code.agent:
            return await play_agent(transcript, seat, self._server)
        loop = ToolLoop(transcript, self._pool, self._toolkit)
        return await loop.play(saves_environment=self.saves_environments)

    def _note_once(self, topic: str, text: str) -> None:
        if topic not in self._noted:
            self._noted.add(topic)
            self._note(text)
