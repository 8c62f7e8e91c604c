"""Data-parallel rollout with a transformers model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from megatron_rl.backends.hf.generator import HFGenerator
from megatron_rl.backends.whole_batch import generate_everywhere, run_episodes_everywhere
from megatron_rl.episodes.public import Episodes
from megatron_rl.samples import Sample, SampleMixin, SamplingParams


class HFRolloutMixin(SampleMixin):
    """The counterpart of `MegatronRolloutMixin`, with the same attributes and methods."""

    model: torch.nn.Module
    generator: HFGenerator

    def sync_weights(self, version: int) -> None:
        self.generator.weight_sync.run(self.model, version)

    def generate(
        self, samples: Iterable[Sample | Mapping[str, Any]], sampling: SamplingParams
    ) -> list[Sample]:
        return generate_everywhere(self.generator.decoder, samples, sampling)

    def run_episodes(
        self,
        samples: Iterable[Sample | Mapping[str, Any]],
        sampling: SamplingParams,
        episodes: Episodes,
    ) -> list[Sample]:
        return run_episodes_everywhere(self.generator.decoder, samples, sampling, episodes.runner)
