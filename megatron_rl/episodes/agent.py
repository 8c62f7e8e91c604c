"""Plays an episode by letting the user's agent talk to the server."""

from collections.abc import Mapping
from typing import Any

from megatron_rl.episodes.server import Server
from megatron_rl.episodes.transcript import EpisodeFailure, Overrun, Transcript
from megatron_rl.record import EpisodeResult
from megatron_rl.rows.columns import column_name
from megatron_rl.util.text import excerpt
from megatron_rl.workers.session import Session
from megatron_rl.workers.worker import TimeLimit


async def play_agent(transcript: Transcript, session: Session, server: Server) -> EpisodeResult:
    seconds = transcript.rules.config.episode_timeout
    async with server.serving(transcript) as (base_url, is_stuck):
        limit = TimeLimit(seconds, lambda: transcript.generating_seconds, is_stuck)
        arguments = _arguments(transcript) | {"base_url": base_url}
        answer = await session.ask("play", arguments, limit=limit)
    if answer.is_unscorable:
        raise EpisodeFailure.of("the agent", answer)
    if is_stuck.done() or (answer.error and transcript.limit_reached):
        # An SDK raises when it is told of a limit, and few agents expect that.
        ending = "kept asking" if is_stuck.done() else f"raised{answer.place}"
        cause = f"the agent {ending} after it was told that {transcript.limit_reached}"
        raise Overrun(cause, "limit") if transcript.segments else EpisodeFailure(cause)
    if answer.is_late:
        cause = f"the agent was stopped after {seconds:g} s (--episode-timeout)"
        raise EpisodeFailure(cause, "limit")
    if answer.error:
        raise EpisodeFailure.of("the agent", answer)
    score, metadata = answer.value
    if score.failure:
        raise EpisodeFailure(f"as its reward, the agent {score.failure}")
    if not transcript.segments:
        raise EpisodeFailure("the agent got no reply from its base_url, so nothing was sampled")
    return EpisodeResult(reward=score.reward, metadata=_additions(transcript, metadata))


def _additions(transcript: Transcript, returned: dict[str, Any]) -> dict[str, Any]:
    """A column of the row is never replaced, or a reward could compare the model with itself."""
    row = transcript.prompt.metadata
    columns = {column_name(name): value for name, value in row.items()}
    additions = {}
    for name, value in returned.items():
        if column_name(name) not in columns:
            additions[name] = value
        elif repr(value) != repr(columns[column_name(name)]):
            transcript.rules.note_once(
                f"column {name}",
                f"the agent returns {excerpt(repr(name), 60)}, which its row has too; the row's "
                "value stands, so rename the agent's if a reward needs it",
            )
    # miles's reward functions see only this column, and there the agent's result joins it.
    if isinstance(nested := row.get("metadata"), Mapping):
        additions["metadata"] = {**nested, **returned}
    return additions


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
