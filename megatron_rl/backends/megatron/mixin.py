"""Rollout across every parallel dimension."""

from collections.abc import Iterable, Mapping
from typing import Any

from megatron_rl.backends.megatron.generator import MegatronGenerator
from megatron_rl.backends.megatron.model.chunks import Model
from megatron_rl.backends.whole_batch import generate_everywhere, run_episodes_everywhere
from megatron_rl.episodes.public import Episodes
from megatron_rl.samples import Sample, SampleMixin, SamplingParams


class MegatronRolloutMixin(SampleMixin):
    """Gives a Megatron trainer generation and weight sync.

    It holds no state, and needs two attributes from its host. Its methods are collective: every
    rank calls them with the same arguments.
    """

    model: Model
    generator: MegatronGenerator

    def sync_weights(self, version: int) -> None:
        """Call it before the first `generate`, and after the model's weights change."""
        self.generator.weight_sync.run(self.model, version)

    def generate(
        self, samples: Iterable[Sample | Mapping[str, Any]], sampling: SamplingParams
    ) -> list[Sample]:
        """Returns all the samples on every rank, in the order given, with their responses."""
        return generate_everywhere(self.generator.decoder, samples, sampling)

    def run_episodes(
        self,
        samples: Iterable[Sample | Mapping[str, Any]],
        sampling: SamplingParams,
        episodes: Episodes,
    ) -> list[Sample]:
        """Like `generate`, but plays each as an episode. One that forks gives several samples."""
        return run_episodes_everywhere(self.generator.decoder, samples, sampling, episodes.runner)
