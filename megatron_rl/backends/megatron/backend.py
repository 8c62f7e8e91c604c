"""A rank's trainer, its generator, or both."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_rl.backends.megatron.generator import MegatronGenerator
from megatron_rl.backends.megatron.mixin import MegatronRolloutMixin
from megatron_rl.backends.megatron.model.model_config import (
    for_inference,
    padded_vocab_size,
    transformer_config,
)
from megatron_rl.backends.megatron.model.policy import PolicyModel
from megatron_rl.backends.megatron.model.topology import Topology
from megatron_rl.backends.megatron.parameters import local_parameters
from megatron_rl.backends.megatron.state.checkpoint_io import prepare_write, read_into
from megatron_rl.backends.megatron.train.trainer import MegatronTrainer
from megatron_rl.backends.megatron.weights.blocks import checkpoint_pieces
from megatron_rl.backends.megatron.weights.hf_weights import gather_hf_tensors, load_weights
from megatron_rl.backends.megatron.weights.initial_weights import load_torch_dist_weights
from megatron_rl.backends.rollout import counts_on_replicas, score_on_replicas
from megatron_rl.config import Config
from megatron_rl.metrics.rollout import EngineCounts
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.codec import Codec
from megatron_rl.runtime.job import Job
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.samples import Sample, SamplingParams


class MegatronBackend(MegatronRolloutMixin):
    """`weights` is a torch_dist checkpoint to start from, in place of the model's safetensors."""

    model: Any  # None on a rank that only generates.

    def __init__(
        self, config: Config, codec: Codec, steps: int, job: Job, weights: Path | None = None
    ) -> None:
        self._job = job
        self._offloads = config.placement.rl_offload_optimizer_during_inference
        self.model = self.trainer = None
        if job.trains:
            topology = _initialise(config, codec)
            self.model = load_model(config, codec, topology, weights)
        if job.trains and not config.replay.debug_rollout_only:
            reference = None
            if config.loss.grpo_kl_beta:
                reference = load_model(config, codec, topology, weights, frozen=True)
            self.trainer = MegatronTrainer(self.model, reference, topology, config, steps)
        if not config.replay.load_debug_rollout_data:
            job.everyone.barrier()  # Here and below: only gloo may wait long for the other role.
            self.generator = MegatronGenerator._for_run(
                self.model, config, codec, job.devices, generates=job.generates
            )

    def sync_weights(self, version: int) -> None:
        self._job.everyone.barrier()
        super().sync_weights(version)

    def generate(
        self, samples: Iterable[Sample | Mapping[str, Any]], sampling: SamplingParams
    ) -> list[Sample]:
        with self.trainer.offloaded() if self.trainer and self._offloads else nullcontext():
            return super().generate(samples, sampling)

    def score(self, samples: Sequence[Sample], sampling: SamplingParams) -> list[list[float]]:
        return score_on_replicas(self.generator._decoder, samples, sampling)

    def rollout_counts(self) -> EngineCounts:
        return counts_on_replicas(self.generator._decoder)

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> None:
        self.generator._decoder.check_fits(prompt_tokens, response_tokens)

    def own_weights(self) -> dict[str, Tensor]:
        return {name: p.data for name, p in local_parameters(self.generator._decoder.model).items()}

    def set_version(self, version: int) -> None:
        self.generator._decoder.set_version(version)

    def prepare_save(self, folder: Path, ranks: Ranks, *, copy: bool) -> Callable[[], None]:
        return prepare_write(self._pieces(), {}, folder, ranks, copy)

    def load(self, folder: Path) -> None:
        read_into(self._pieces(), folder)

    def _pieces(self) -> list[Any]:
        model = self.generator._decoder.model
        tp = Topology.of(model).tp
        return checkpoint_pieces(self.own_weights(), model.architecture, tp, self._job.role)

    @staticmethod
    def read_hf_tensors(
        checkpoint: Path, config: Config, codec: Codec
    ) -> Iterator[tuple[str, Tensor]]:
        topology = _initialise(config, codec)
        model = load_model(config, codec, topology, checkpoint, frozen=True)
        return gather_hf_tensors(model, Architecture.of(codec.source), topology)


def _initialise(config: Config, codec: Codec) -> Topology:
    layers = codec.source.config.num_hidden_layers
    return Topology.initialise(config.layout, layers, config.model.seed)


def load_model(
    config: Config, codec: Codec, topology: Topology, weights: Path | None, frozen: bool = False
) -> torch.nn.Module:
    """One PolicyModel, or under a virtual pipeline a list of them."""
    architecture = Architecture.of(codec.source)
    model_config = transformer_config(architecture, config, topology)
    model_config = for_inference(model_config) if frozen else model_config
    shared = model_config, architecture, topology, padded_vocab_size(architecture, config, topology)
    runs = config.layout.stages(architecture.layers)[topology.pp.rank]
    model: torch.nn.Module
    if len(runs) == 1:
        model = PolicyModel(*shared, runs[0])
    else:
        model = torch.nn.ModuleList(PolicyModel(*shared, run, n) for n, run in enumerate(runs))
    if weights:
        load_torch_dist_weights(model, weights, topology)
    else:
        load_weights(model, architecture, codec.source, topology)
    return model.eval().requires_grad_(False) if frozen else model
