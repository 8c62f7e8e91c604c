"""Generation as the mixins offer it: every rank passes all the samples, and gets them all back."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from megatron_rl.backends.protocols import Generator
from megatron_rl.backends.rollouts import roll_out
from megatron_rl.engine.feed import Requests
from megatron_rl.episodes.runner import EpisodeRunner
from megatron_rl.errors import InputError
from megatron_rl.rows.reader import RowReader, RowTakers
from megatron_rl.samples import (
    Completion,
    Episode,
    Sample,
    SampleMixin,
    SamplingParams,
    by_prompt,
    segments_of,
)
from megatron_rl.util.keys import derive_seed

Rows = Iterable[Sample | Mapping[str, Any]]


def generate_everywhere(generator: Generator, rows: Rows, sampling: SamplingParams) -> list[Sample]:
    prompts = generator.codec.tokenized(SampleMixin.to_samples(rows), generator.length_limit)
    if longest := max((len(sample.prompt_tokens) for sample in prompts), default=0):
        # A caller may catch the refusal and go on, so no rank may be left inside this call.
        generator.ranks.agree_on(lambda: generator.check_fits(longest, sampling.max_new_tokens))
    placed = _own_samples(generator, prompts, sampling, None)
    # A user's labels and metadata need not survive a pickle, so only what was sampled travels.
    outputs = dict(generator.ranks.concatenate([(p, _completion_of(s)) for p, s in placed]))
    return SampleMixin.merge_outputs(prompts, [outputs[place] for place in range(len(prompts))])


def run_episodes_everywhere(
    generator: Generator, rows: Rows, sampling: SamplingParams, episodes: EpisodeRunner
) -> list[Sample]:
    episodes.parser(generator.codec)
    toolkit = episodes.describe(generator.ranks)
    given = _episode_samples(rows, RowTakers(tuple(toolkit.tool_names), bool(toolkit.name)))
    if any(sample.prompt_tokens and not sample.prompt for sample in given):
        raise InputError("an episode starts from its sample's prompt, and not from prompt_tokens")
    prompts = generator.codec.tokenized(given, generator.length_limit)
    generator.ranks.agree_on(
        lambda: episodes.check_fits(generator.check_fits, generator.length_limit)
    )
    own = [
        (place, replace(sample, label=None, metadata={}))
        for place, sample in _own_samples(generator, prompts, sampling, episodes)
    ]
    played, samples = dict(generator.ranks.concatenate(own)), []
    for place, prompt in enumerate(prompts):
        episode = played[place]
        assert isinstance(episode, Episode)
        metadata = {**deepcopy(prompt.metadata), **episode.result.metadata}
        episode = replace(episode, index=prompt.index, label=prompt.label, metadata=metadata)
        samples += segments_of(replace(episode, reward=episode.result.reward))
    return samples


def _episode_samples(rows: Rows, takers: RowTakers) -> list[Sample]:
    """Reads rows as a run does, so that the user's code finds the same columns."""
    samples, reader = [], RowReader(takers=takers)
    for place, row in enumerate(rows):
        if not isinstance(row, Sample):
            read = reader.read_prompt(row)
            row = Sample(
                prompt=read.prompt,
                label=read.label,
                metadata=read.passed_on(row),
                index=place,
                group_index=place,
            )
        samples.append(row)
    return samples


def _own_samples(
    generator: Generator,
    prompts: Sequence[Sample],
    sampling: SamplingParams,
    episodes: EpisodeRunner | None,
) -> list[tuple[int, Sample]]:
    """Returns those that end up on this rank, each with its place among the prompts."""
    # A trainer that leaves the seed alone must not explore with the same noise at every step.
    sampling = replace(sampling, seed=sampling.seed or generator.version)
    prompts = _with_own_noise(prompts)
    groups = _groups(prompts, generator.replicas.size)
    requests = Requests(list(map(len, groups)), lambda n: [prompts[p] for p in groups[n]])
    own = roll_out(generator, requests, sampling, episodes)
    return [pair for n, samples in own.items() for pair in zip(groups[n], samples, strict=True)]


def _with_own_noise(samples: Sequence[Sample]) -> list[Sample]:
    """The index keys the noise, so samples that repeat one would get the same response."""
    seen, keyed = Counter[int](), []
    for sample in samples:
        repeats = seen[sample.index]
        seen[sample.index] += 1
        index = derive_seed("repeat", int(sample.index), repeats) >> 1 if repeats else sample.index
        keyed.append(replace(sample, index=index))
    return keyed


def _completion_of(sample: Sample) -> Completion:
    assert sample.finish_reason and sample.policy_version is not None
    return Completion(
        text=sample.response,
        tokens=sample.response_tokens,
        log_probs=sample.rollout_log_probs or (),
        finish_reason=sample.finish_reason,
        policy_version=sample.policy_version,
        routes=sample.routes,
    )


def _groups(samples: Sequence[Sample], replicas: int) -> list[list[int]]:
    """Keeps equal prompts together, so that each is prefilled once, unless a replica would idle."""
    groups = by_prompt(samples)
    return groups if len(groups) >= replicas else [[place] for group in groups for place in group]
