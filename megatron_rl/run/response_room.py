"""Under --seq-length, gives the responses all the room that the longest prompt leaves."""

from dataclasses import replace
from typing import Any

from megatron_rl.config import Config
from megatron_rl.data.prompts import PromptSet
from megatron_rl.models.codec import Codec
from megatron_rl.models.limits import LengthLimit
from megatron_rl.runtime.job import Job
from megatron_rl.runtime.node import Node
from megatron_rl.runtime.ranks import Ranks


class AnyRow:
    """The rewards check the rows later, when they are read for the run."""

    def check_label(self, label: Any) -> None: ...

    def check_columns(self, columns: set[str]) -> None: ...


def with_response_room(
    config: Config, codec: Codec, limit: LengthLimit, job: Job
) -> tuple[Config, list[str]]:
    """Collective. Also returns a note, if it changed the config. Episodes stop by themselves."""
    total, evaluation = config.model.seq_length, config.evaluation
    lengths = (config.sampling.rollout_max_response_len, evaluation.eval_max_response_len)
    if not total or total not in lengths or config.episodes.is_on:
        return config, []
    own = _longest_prompt(config, codec, limit, job.role) if job.generates else 0
    longest = max(job.everyone.gather(own))
    training, held_out = (total - longest if tokens == total else tokens for tokens in lengths)
    assert training
    config = replace(
        config,
        sampling=replace(config.sampling, rollout_max_response_len=training),
        evaluation=replace(evaluation, eval_max_response_len=held_out),
    )
    return config, [
        f"a response has up to {total - longest} tokens, which is what the longest prompt leaves "
        f"of --seq-length {total}"
    ]


def _longest_prompt(config: Config, codec: Codec, limit: LengthLimit, ranks: Ranks) -> int:
    """Returns the most tokens in this rank's share of the prompts."""
    sets = [([path], True) for _, path in config.evaluation.eval_prompt_data]
    sets += [(list(config.data.prompt_data), False)] if config.data.prompt_data else []
    node, lengths = Node.among(ranks), [0]
    loaded = [
        PromptSet(sources, config.data, codec, AnyRow(), limit, 1, held_out=held_out, node=node)
        for sources, held_out in sets
    ]
    for rows in loaded:
        lengths += (len(rows[n].prompt_tokens) for n in range(ranks.rank, len(rows), ranks.size))
    return max(lengths)
