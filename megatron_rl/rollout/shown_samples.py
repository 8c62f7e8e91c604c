"""Picks a few groups of each step for people to read."""

from typing import Any

from megatron_rl.batch.advantages import Advantages
from megatron_rl.batch.share import SampleShare
from megatron_rl.record import Record
from megatron_rl.runtime.ranks import Ranks


def shown_samples(
    samples: SampleShare, advantages: Advantages, groups: int, ranks: Ranks
) -> list[dict[str, Any]]:
    """Collective. The first rank gets the step's first groups, which no layout changes."""
    first = samples.table.groups()[:groups] if ranks.rank == 0 else []
    places = [place for group in first for place in group]
    found = samples.fetch_as(_row, places, ranks)
    values = dict(zip(advantages.places, advantages.values, strict=True))
    size = {"step_samples": len(samples.table)}
    return [found[place] | {"advantage": values.get(place)} | size for place in places]


def _row(record: Record) -> dict[str, Any]:
    own = record.info
    return {
        "group": own.group_index,
        "index": own.index,
        "prompt": own.prompt,
        "label": own.label,
        "response": own.response,
        "reward": own.reward,
        "finish_reason": own.finish_reason,
        "response_tokens": record.sampled_length,
        "conversations": own.messages and [one.info.messages for one in record.segments()],
        "outcome": own.outcome,
        "failure": own.failure,
    }
