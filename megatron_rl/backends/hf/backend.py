"""A transformers model that both trains and generates."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_rl.backends.hf.generator import HFGenerator
from megatron_rl.backends.hf.mixin import HFRolloutMixin
from megatron_rl.backends.hf.model import lasting_tensors, load_model
from megatron_rl.backends.hf.stored_form import StoredForm
from megatron_rl.backends.hf.trainer import HFTrainer, prepare_write
from megatron_rl.backends.rollout import counts_on_replicas, score_on_replicas
from megatron_rl.checkpoint.dcp_io import read_tensors
from megatron_rl.config import Config
from megatron_rl.metrics.rollout import EngineCounts
from megatron_rl.models.codec import Codec
from megatron_rl.runtime.job import Job
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample, SamplingParams


class HFBackend(HFRolloutMixin):
    def __init__(
        self, config: Config, codec: Codec, steps: int, job: Job, weights: Path | None = None
    ) -> None:
        torch.manual_seed(config.model.seed % 2**32)
        replicas = Ranks(dist.group.WORLD)
        self.model = _load(config, codec, weights)
        self.trainer = None
        if not config.replay.debug_rollout_only:
            reference = _load(config, codec, weights) if config.loss.grpo_kl_beta else None
            is_writer = replicas.rank == 0
            form = StoredForm.of(self.model, codec.source, weights) if is_writer else StoredForm()
            self.trainer = HFTrainer(self.model, reference, form, replicas, config, steps)
        most = config.sampling.inference_dynamic_batching_max_requests
        self.generator = HFGenerator(codec, group=replicas.group, max_requests=most)
        self._older = deepcopy(self.model) if config.placement.is_off_policy else None

    def sync_weights(self, version: int) -> None:
        if self._older is not None:
            self._older.load_state_dict(self.model.state_dict())
        self.generator._sync(self.model if self._older is None else self._older, version)

    def score(self, samples: Sequence[Sample], sampling: SamplingParams) -> list[list[float]]:
        return score_on_replicas(self.generator._decoder, samples, sampling)

    def rollout_counts(self) -> EngineCounts:
        return counts_on_replicas(self.generator._decoder)

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> None:
        self.generator._decoder.check_fits(prompt_tokens, response_tokens)

    def own_weights(self) -> dict[str, torch.Tensor]:
        return lasting_tensors(self._older)

    def set_version(self, version: int) -> None:
        self.generator._decoder.model, self.generator._decoder.version = self._older, version

    def prepare_save(self, folder: Path, ranks: Ranks, *, copy: bool) -> Callable[[], None]:
        return prepare_write(self.own_weights(), folder, ranks, copy)

    def load(self, folder: Path) -> None:
        read_tensors(self.own_weights(), folder)

    @staticmethod
    def read_hf_tensors(
        checkpoint: Path, config: Config, codec: Codec
    ) -> Iterator[tuple[str, torch.Tensor]]:
        model = _load(config, codec, checkpoint)
        return StoredForm.of(model, codec.source, checkpoint).tensors(model)


def _load(config: Config, codec: Codec, weights: Path | None) -> torch.nn.Module:
    return load_model(codec.source, torch.bfloat16 if config.model.bf16 else torch.float32, weights)
