"""A generating rank's working memory beside the KV cache."""

from dataclasses import dataclass
from functools import cached_property

from megatron_rl.backends.megatron.memory import layers
from megatron_rl.backends.megatron.memory.parts import Hardware, Part, Parts
from megatron_rl.backends.megatron.memory.state import (
    layers_of,
    number_bytes,
    vocabulary_rows,
    weight_bytes,
)
from megatron_rl.backends.megatron.memory.workload import Sequences
from megatron_rl.config import Config
from megatron_rl.engine.batches import bucket
from megatron_rl.engine.capacity import PREFILL_TOKENS
from megatron_rl.engine.graphs import MOST_TAPED_ROWS
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.device import can_prepack_bf16, has_native_bf16


@dataclass(frozen=True)
class GenerationPasses:
    """Every method returns bytes on one rank. `samples` are those that its replica is dealt."""

    model: Architecture
    config: Config
    hardware: Hardware

    def of_rollout(self, rollout: Sequences, samples: int, stage: int) -> Parts:
        rows = self._rows(samples)
        prompts = min(rollout.groups_in(samples), self._max_running) * (rollout.prompt - 1)
        is_full = self.config.episodes.is_on  # Observations are prefilled too.
        tokens = (PREFILL_TOKENS if is_full else min(prompts, PREFILL_TOKENS)) + rows
        a_token = max(
            layers.inference_bytes(layer, self._on) for layer in set(self.model.layer_specs)
        )
        return {
            Part.ACTIVATIONS: tokens * a_token,
            Part.LOGITS: rows * self._logits_a_row(stage),
            Part.PACKED_WEIGHTS: self._packed_weights(stage),
        }

    def graphs(self, samples: int, stage: int) -> float:
        """They last for the whole run, with one for each size of batch as sequences finish."""
        if not self.config.sampling.decode_graphs:
            return 0
        rows, logits = self._rows(samples), self._logits_a_row(stage)
        numbers = layers_of(self.model, self.config.generator_layout, stage)
        own = [self.model.layer_specs[number] for number in numbers]
        if not self.hardware.is_cpu:  # CUDA's graphs share one pool, which the largest sizes.
            return rows * (max(layers.inference_bytes(one, self._on) for one in set(own)) + logits)
        if self.model.experts:  # On a CPU, experts read their counts back, which a tape cannot.
            return 0
        sizes = {bucket(size) for size in range(1, min(rows, MOST_TAPED_ROWS) + 1)}
        return sum(sizes) * (sum(layers.all_bytes(layer, self._on) for layer in own) + logits)

    def _rows(self, samples: int) -> int:
        """A pipeline decodes its sequences in a batch for each stage."""
        depth = self.config.generator_layout.pipeline_model_parallel_size
        return bucket(-(-min(samples, self._max_running) // depth))

    def _logits_a_row(self, stage: int) -> int:
        layout = self.config.generator_layout
        is_last = stage == layout.pipeline_model_parallel_size - 1
        return is_last * vocabulary_rows(self.model, self.config, layout) * self._on.width

    def _packed_weights(self, stage: int) -> float:
        """A CPU decodes with a repacked copy of each matrix, unless it has bf16 instructions."""
        if not self.hardware.is_cpu:
            return 0
        if self.config.model.bf16 and (has_native_bf16() or not can_prepack_bf16()):
            return 0
        model, layout = self.model, self.config.generator_layout
        is_also_output = model.tied and layout.pipeline_model_parallel_size == 1
        table = vocabulary_rows(model, self.config, layout) * model.hidden_size * self._on.width
        embedding = table if stage == 0 and not is_also_output else 0
        return weight_bytes(model, self.config, layout, stage) - embedding

    @property
    def _max_running(self) -> int:
        return self.config.sampling.inference_dynamic_batching_max_requests

    @cached_property
    def _on(self) -> layers.Sharding:
        tp = self.config.generator_layout.tensor_model_parallel_size
        return layers.Sharding(self.model.hidden_size, number_bytes(self.config), tp)
