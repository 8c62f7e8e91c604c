"""Rollout across every parallel dimension."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from megatron_rl.backends.megatron.generator import MegatronGenerator
from megatron_rl.samples import Sample, SampleMixin, SamplingParams


class MegatronRolloutMixin(SampleMixin):
    """Gives a Megatron trainer generation and weight sync.

    It holds no state, and needs two attributes from its host. Both methods are collective: every
    rank calls them with the same arguments.
    """

    model: torch.nn.Module
    generator: MegatronGenerator

    def sync_weights(self, version: int) -> None:
        """Call it before the first `generate`, and after the model's weights change."""
        self.generator._sync(self.model, version)

    def generate(
        self, samples: Iterable[Sample | Mapping[str, Any]], sampling: SamplingParams
    ) -> list[Sample]:
        """Returns all the samples on every rank, in the order given, with their responses."""
        generator = self.generator
        prompts = generator._codec.tokenized(self.to_samples(samples))
        replicas = generator._topology.dp
        share = self._share(prompts, replicas.size, replicas.rank)
        completed = generator._complete([prompts[place] for place in share], sampling)
        outputs = dict(replicas.concatenate(list(zip(share, completed, strict=True))))
        return self.merge_outputs(prompts, [outputs[place] for place in range(len(prompts))])

    def _share(self, samples: Sequence[Sample], replicas: int, replica: int) -> list[int]:
        """Whole groups, so that each is prefilled once, unless that would idle a replica."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for place, sample in enumerate(samples):
            groups.setdefault(sample.prompt_tokens, []).append(place)
        units = list(groups.values())
        if len(units) < replicas:
            units = [[place] for unit in units for place in unit]
        return [place for unit in self.split_evenly(units, replicas)[replica] for place in unit]
