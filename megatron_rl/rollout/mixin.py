"""The methods that each backend's mixin gives to a run's actor, and to a user's own trainer."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import Any

from megatron_rl.episodes.public import Episodes
from megatron_rl.episodes.runner import EpisodeRunner
from megatron_rl.errors import InputError
from megatron_rl.record import Record
from megatron_rl.rollout.driver import drive
from megatron_rl.rollout.generator import Generator
from megatron_rl.rollout.tasks import PromptGroups
from megatron_rl.rows.reader import EpisodeAbilities, PromptReader
from megatron_rl.samples import Completion, Sample, SampleMixin, SamplingParams, by_prompt
from megatron_rl.util.keys import derive_seed

Rows = Iterable[Sample | Mapping[str, Any]]


class RolloutMixin(SampleMixin):
    """It holds no state, and needs two attributes from its host.

    Its methods are collective: every rank calls them with the same arguments.
    """

    model: Any
    generator: Generator

    def sync_weights(self, version: int) -> None:
        """Call it before the first rollout, and after the model's weights change."""
        self.generator.load_weights(self.model, version)

    def generate_groups(
        self,
        groups: Iterable[Rows] | PromptGroups,
        sampling: SamplingParams,
        episodes: Episodes | EpisodeRunner | None = None,
    ) -> dict[int, list[Record]]:
        """Returns this rank's groups, by their place among those given. Each is on one rank."""
        runner = episodes.runner if isinstance(episodes, Episodes) else episodes
        if isinstance(groups, PromptGroups):  # A run has checked and numbered its prompts.
            return drive(self.generator, groups, sampling, runner)

        given = [list(group) for group in groups]
        numbered = [(number, row) for number, group in enumerate(given) for row in group]
        read = _prompts(self.generator, [row for _, row in numbered], runner)
        prompts = [
            prompt if isinstance(row, Sample) else replace(prompt, group_index=number)
            for prompt, (number, row) in zip(read, numbered, strict=True)
        ]
        places = iter(range(len(prompts)))
        by_group = [list(islice(places, len(group))) for group in given]
        return self._generate_places(prompts, by_group, sampling, runner)

    def generate(self, samples: Rows, sampling: SamplingParams) -> list[Sample]:
        """Returns all the samples on every rank, in the order given, with their responses."""
        prompts = _prompts(self.generator, samples, None)
        outputs = [_completion(record.sample()) for record in self._gathered(prompts, sampling)]
        return self.merge_outputs(prompts, outputs)

    def run_episodes(
        self, samples: Rows, sampling: SamplingParams, episodes: Episodes
    ) -> list[Sample]:
        """Like `generate`, but plays each as an episode. One that forks gives several samples."""
        prompts, played = _prompts(self.generator, samples, episodes.runner), []
        records = self._gathered(prompts, sampling, episodes.runner)
        for prompt, record in zip(prompts, records, strict=True):
            assert record.episode
            played += record.with_info(
                index=prompt.index,
                label=prompt.label,
                metadata={**deepcopy(prompt.metadata), **record.episode.metadata},
                reward=record.episode.reward,
            ).samples()
        return played

    def _gathered(
        self,
        prompts: Sequence[Sample],
        sampling: SamplingParams,
        episodes: EpisodeRunner | None = None,
    ) -> list[Record]:
        """Keeps equal prompts together, to prefill each once, unless a replica would then idle.

        A user's labels and metadata need not survive a pickle, so they do not travel.
        """
        info, groups = self.generator.info, by_prompt(prompts)
        if len(groups) < info.data_parallel.size:
            groups = [[place] for group in groups for place in group]
        own = self._generate_places(prompts, groups, sampling, episodes)
        placed = [
            (place, record.with_info(label=None, metadata={}))
            for number, records in own.items()
            for place, record in zip(groups[number], records, strict=True)
        ]
        found = dict(info.ranks.concatenate(placed))
        return [found[place] for place in range(len(prompts))]

    def _generate_places(
        self,
        prompts: Sequence[Sample],
        groups: Sequence[Sequence[int]],
        sampling: SamplingParams,
        episodes: EpisodeRunner | None,
    ) -> dict[int, list[Record]]:
        """`groups` are of places among a user's prompts, which no plan has checked."""
        _check_fits(self.generator, prompts, sampling, episodes)
        keyed = _with_own_noise(prompts)
        drawn = PromptGroups(list(map(len, groups)), lambda n: [keyed[p] for p in groups[n]])
        # A trainer that leaves the seed alone must not explore with the same noise at every step.
        sampling = replace(sampling, seed=sampling.seed or self.generator.version)
        return drive(self.generator, drawn, sampling, episodes)


def _prompts(generator: Generator, rows: Rows, episodes: EpisodeRunner | None) -> list[Sample]:
    info = generator.info
    if episodes is None:
        return info.codec.tokenized(SampleMixin.to_samples(rows), info.length_limit)
    episodes.parser(info.codec)
    toolkit = episodes.describe(info.ranks)
    # As a run reads them, so that the user's code finds the same columns.
    reader, samples = (
        PromptReader(abilities=EpisodeAbilities(tuple(toolkit.tool_names), bool(toolkit.name))),
        [],
    )
    for place, row in enumerate(rows):
        if not isinstance(row, Sample):
            read = reader.read_prompt(row)
            row = Sample(
                prompt=read.prompt,
                label=read.label,
                metadata=read.passed_on(row),
                images=read.images,
                index=place,
                group_index=place,
            )
        elif row.prompt_tokens and not row.prompt:
            raise InputError(
                "an episode starts from its sample's prompt, and not from prompt_tokens"
            )
        samples.append(row)
    return info.codec.tokenized(samples, info.length_limit)


def _check_fits(
    generator: Generator,
    prompts: Sequence[Sample],
    sampling: SamplingParams,
    episodes: EpisodeRunner | None,
) -> None:
    """A caller may catch the refusal and go on, so no rank may be left inside its call."""
    info, longest = generator.info, max((len(one.prompt_tokens) for one in prompts), default=0)
    if episodes:
        info.ranks.agree_on(lambda: episodes.check_fits(generator.check_fits, info.length_limit))
    elif longest:
        info.ranks.agree_on(lambda: generator.check_fits(longest, sampling.max_new_tokens))


def _with_own_noise(samples: Sequence[Sample]) -> list[Sample]:
    """The index keys the noise, so samples that repeat one would get the same response."""
    seen, keyed = Counter[int](), []
    for sample in samples:
        repeats = seen[sample.index]
        seen[sample.index] += 1
        index = derive_seed("repeat", int(sample.index), repeats) >> 1 if repeats else sample.index
        keyed.append(replace(sample, index=index))
    return keyed


def _completion(sample: Sample) -> Completion:
    assert sample.finish_reason and sample.policy_version is not None
    return Completion(
        text=sample.response,
        tokens=sample.response_tokens,
        log_probs=sample.rollout_log_probs or (),
        finish_reason=sample.finish_reason,
        policy_version=sample.policy_version,
        routes=sample.routes,
    )
