"""Plays an episode by letting the user's agent talk to the server."""

from collections.abc import Mapping
from typing import Any

from megatron_rl.episodes.server import Server
from megatron_rl.episodes.transcript import Transcript
from megatron_rl.episodes.workers.pool import EpisodeFailure
from megatron_rl.episodes.workers.seat import Seat
from megatron_rl.samples import EpisodeOutcome
from megatron_rl.util.text import excerpt


async def play_agent(transcript: Transcript, seat: Seat, server: Server) -> EpisodeOutcome:
    """Raises Lost if the episode has to start again, with a new transcript."""
    seconds = transcript.rules.config.episode_timeout
    async with server.serving(transcript) as base_url:
        answer = await seat.ask_once(
            "play",
            (_arguments(transcript) | {"base_url": base_url},),
            lambda elapsed: seconds - elapsed + transcript.generating_seconds,
        )
    if answer.is_late:
        raise EpisodeFailure(f"the agent was stopped after {seconds:g} s (--episode-timeout)")
    if answer.error:
        # An SDK raises when it is told of a limit, and few agents expect that.
        if transcript.has_reached_limit and transcript.segments:
            return EpisodeOutcome()
        raise EpisodeFailure(f"the agent failed: {excerpt(answer.error, 300)}{answer.place}")
    outcome, metadata = answer.value
    if outcome.failure:
        raise EpisodeFailure(f"as its reward, the agent {outcome.failure}")
    if not transcript.segments:
        raise EpisodeFailure("the agent got no reply from its base_url, so nothing was sampled")
    return EpisodeOutcome(reward=outcome.reward, metadata=metadata)


def _arguments(transcript: Transcript) -> dict[str, Any]:
    prompt, sampling = transcript.prompt, transcript.rules.sampling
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
