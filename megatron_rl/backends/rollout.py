"""The part of rollout that does not depend on what holds the model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from megatron_rl.metrics.rollout import EngineCounts
from megatron_rl.models.codec import Codec
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Completion, Sample, SampleMixin, SamplingParams


class ReplicaGenerator(Protocol):
    """One copy of the model, on however many ranks."""

    @property
    def codec(self) -> Codec: ...

    @property
    def replicas(self) -> Ranks: ...

    @property
    def counts(self) -> EngineCounts:
        """Of the last call of `complete`."""

    def complete(self, samples: Sequence[Sample], params: SamplingParams) -> list[Completion]: ...

    def score(self, samples: Sequence[Sample], temperature: float) -> list[list[float]]: ...


def generate_on_replicas(
    generator: ReplicaGenerator,
    rows: Iterable[Sample | Mapping[str, Any]],
    sampling: SamplingParams,
) -> list[Sample]:
    prompts = generator.codec.tokenized(SampleMixin.to_samples(rows))
    share = _share(prompts, generator.replicas)
    completed = generator.complete([prompts[place] for place in share], sampling)
    outputs = dict(generator.replicas.concatenate(list(zip(share, completed, strict=True))))
    return SampleMixin.merge_outputs(prompts, [outputs[place] for place in range(len(prompts))])


def score_on_replicas(
    generator: ReplicaGenerator, samples: Sequence[Sample], sampling: SamplingParams
) -> list[list[float]]:
    replicas = generator.replicas
    share = SampleMixin.split_evenly(samples, replicas.size)[replicas.rank]
    return replicas.concatenate(generator.score(share, sampling.log_prob_temperature))


def counts_on_replicas(generator: ReplicaGenerator) -> EngineCounts:
    return EngineCounts.combined(generator.replicas.concatenate([generator.counts]))


def _share(samples: Sequence[Sample], replicas: Ranks) -> list[int]:
    """Whole groups, so that each is prefilled once, unless that would idle a replica."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for place, sample in enumerate(samples):
        groups.setdefault(sample.prompt_tokens, []).append(place)
    units = list(groups.values())
    if len(units) < replicas.size:
        units = [[place] for unit in units for place in unit]
    own = SampleMixin.split_evenly(units, replicas.size)[replicas.rank]
    return [place for unit in own for place in unit]
