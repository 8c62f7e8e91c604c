"""Plays an episode by letting the user's agent talk to the server."""

from collections.abc import Mapping
from typing import Any

from megatron_rl.episodes.server import Server
from megatron_rl.episodes.transcript import Transcript
from megatron_rl.episodes.workers.pool import EpisodeFailure
from megatron_rl.episodes.workers.seat import Seat
from megatron_rl.rows.columns import column_name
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
        cause = excerpt(answer.error, 300) + answer.place
        # An SDK raises when it is told of a limit, and few agents expect that.
        if not (transcript.has_reached_limit and transcript.segments):
            raise EpisodeFailure(f"the agent failed: {cause}")
        transcript.rules.note_once(
            "uncaught limit",
            "an agent raised after it was told of a limit, so its episode is truncated and has no "
            f"reward from the agent; to give one, catch the status 400: {cause}",
        )
        return EpisodeOutcome()
    outcome, metadata = answer.value
    if outcome.failure:
        raise EpisodeFailure(f"as its reward, the agent {outcome.failure}")
    if not transcript.segments:
        raise EpisodeFailure("the agent got no reply from its base_url, so nothing was sampled")
    return EpisodeOutcome(reward=outcome.reward, metadata=_additions(transcript, metadata))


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
