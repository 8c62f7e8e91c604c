"""Generates groups of samples, each as one turn or as an episode."""

from megatron_rl.backends.protocols import Generator
from megatron_rl.engine.feed import OneTurn, Requests
from megatron_rl.episodes.runner import EpisodeRunner
from megatron_rl.samples import Sample, SamplingParams


def roll_out(
    generator: Generator,
    requests: Requests,
    sampling: SamplingParams,
    episodes: EpisodeRunner | None = None,
) -> dict[int, list[Sample]]:
    """Collective. Returns this rank's groups by number. Each is on one rank of its replica."""
    codec, replica = generator.codec, generator.replica
    if episodes is None:
        return generator.serve(OneTurn(requests, sampling, codec, replica), sampling)
    sizes, in_step = (generator.max_requests, generator.length_limit), generator.lockstep_reason
    with episodes.feed(requests, sampling, codec, replica, *sizes, in_step=bool(in_step)) as feed:
        return generator.serve(feed, sampling)
