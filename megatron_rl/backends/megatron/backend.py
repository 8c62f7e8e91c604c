"""A trainer and a generator that share their ranks and their weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from megatron_rl.backends.megatron.architecture import Architecture
from megatron_rl.backends.megatron.generator import MegatronGenerator
from megatron_rl.backends.megatron.hf_weights import gather_hf_tensors, load_weights
from megatron_rl.backends.megatron.initial_weights import load_torch_dist_weights
from megatron_rl.backends.megatron.model import PolicyModel, for_inference, transformer_config
from megatron_rl.backends.megatron.rollout import MegatronRolloutMixin
from megatron_rl.backends.megatron.topology import Topology
from megatron_rl.backends.megatron.trainer import MegatronTrainer
from megatron_rl.backends.rollout import score_on_replicas
from megatron_rl.config import Config
from megatron_rl.hub.codec import Codec
from megatron_rl.samples import Sample, SamplingParams


class MegatronBackend(MegatronRolloutMixin):
    """`weights` is a torch_dist checkpoint to start from, in place of the model's safetensors."""

    def __init__(
        self, config: Config, codec: Codec, steps: int, weights: Path | None = None
    ) -> None:
        topology = Topology.initialise(config.layout, config.model.seed)
        self.model = _load_model(config, codec, topology, weights)
        self.trainer = None
        if not config.replay.debug_rollout_only:
            reference = None
            if config.loss.grpo_kl_beta:
                reference = _load_model(config, codec, topology, weights, frozen=True)
            self.trainer = MegatronTrainer(self.model, reference, topology, config, steps)
        if not config.replay.load_debug_rollout_data:
            self.generator = MegatronGenerator(
                self.model,
                codec,
                cache_gb=config.sampling.inference_dynamic_batching_buffer_size_gb,
                max_requests=config.sampling.inference_dynamic_batching_max_requests,
            )

    def score(self, samples: Sequence[Sample], sampling: SamplingParams) -> list[list[float]]:
        return score_on_replicas(self.generator, samples, sampling)

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> None:
        self.generator._check_fits(prompt_tokens, response_tokens)

    @staticmethod
    def read_hf_tensors(
        checkpoint: Path, config: Config, codec: Codec
    ) -> Iterator[tuple[str, Tensor]]:
        topology = Topology.initialise(config.layout, config.model.seed)
        model = _load_model(config, codec, topology, checkpoint, frozen=True)
        return gather_hf_tensors(model, model.architecture, topology)


def _load_model(
    config: Config, codec: Codec, topology: Topology, weights: Path | None, frozen: bool = False
) -> PolicyModel:
    architecture = Architecture.of(codec.source)
    multiple = config.model.make_vocab_size_divisible_by * topology.tp.size
    padded_vocab_size = -(-architecture.vocab_size // multiple) * multiple
    model_config = transformer_config(architecture, config, topology)
    model_config = for_inference(model_config) if frozen else model_config
    model = PolicyModel(model_config, architecture, topology, padded_vocab_size)
    if weights:
        load_torch_dist_weights(model, weights, topology)
    else:
        load_weights(model, architecture, codec.source, topology)
    return model.eval().requires_grad_(False) if frozen else model
