"""A generating rank's KV cache, sized by the engine's own arithmetic, and its working memory."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from megatron_rl.backends.megatron.cache_shapes import cache_shapes
from megatron_rl.config import RunSpec
from megatron_rl.config.spec import GeneratorRole
from megatron_rl.engine.batches import bucket
from megatron_rl.engine.cache import block_bytes
from megatron_rl.engine.capacity import (
    PREFILL_TOKENS,
    Blocks,
    Budget,
    Footprint,
    LongestRequests,
    RankMemory,
)
from megatron_rl.engine.graphs import MOST_TAPED_ROWS
from megatron_rl.errors import InputError
from megatron_rl.estimate import layers
from megatron_rl.estimate.parts import Decoding, Hardware, Part, PartSizes
from megatron_rl.estimate.state import (
    layers_of,
    number_bytes,
    vocabulary_rows,
    weight_bytes,
)
from megatron_rl.estimate.workload import Sequences, Workload
from megatron_rl.models.architecture import Architecture
from megatron_rl.ops.paged_attention import PAGE_SIZE
from megatron_rl.runtime.device import (
    CPU_CACHE_BYTES,
    STEADY_CACHE_SHARE,
    can_prepack_bf16,
    gpu_cache_bytes,
    has_native_bf16,
)

GPU_PAGE_SIZE = 64  # That of the Triton kernels, which a machine that plans may be unable to load.


class CachePlan:
    """Follows what the generator does with a rollout, as if every prompt were the longest."""

    def __init__(
        self,
        model: Architecture,
        spec: RunSpec,
        ranks: int,
        hardware: Hardware,
        work: Workload,
        fixed_bytes: float | None = None,
    ) -> None:
        self._role, self._hardware, self._work = spec.generator, hardware, work
        self._fixed_bytes = fixed_bytes
        layout = self._role.layout
        self.replicas = layout.replicas(spec.generating_ranks(ranks))
        self._max_running = self._role.sampling.inference_dynamic_batching_max_requests
        self._most_held = max(self._max_running, spec.policy.batch.pooled_samples(self.replicas))
        shapes = cache_shapes(model, layout.tensor_model_parallel_size)
        self.footprint = Footprint.of(shapes, PAGE_SIZE if hardware.is_cpu else GPU_PAGE_SIZE)
        dtype = torch.bfloat16 if self._role.model.bf16 else torch.float32
        self.block_bytes = [
            block_bytes(shapes[run.start : run.stop], dtype, self.footprint.page_size)
            for (run,) in layout.stages(model.layers)
        ]

    def budget(self, held: Sequence[float]) -> Budget:
        """`held` has the bytes that are in use on each stage's device as the cache is sized."""
        allowed = [self._allowed(self._hardware.usable - own) for own in held]
        return Budget(list(map(RankMemory, allowed, self.block_bytes)))

    def allocated(self, rollout: Sequences, budget: Budget) -> list[int]:
        """Returns the bytes on each stage."""
        blocks = self._blocks(rollout, budget)
        return [rank.bytes_of(blocks) for rank in budget.ranks]

    def decoding(self, rollout: Sequences, budget: Budget) -> Decoding:
        blocks, wanted = self._blocks(rollout, budget), self.share_of(rollout)
        counts = range(1, min(wanted, self._max_running) + 1)

        def is_too_many(count: int) -> bool:
            prefixes = [rollout.prompt - 1] * rollout.groups_in(count)
            held = self.footprint.blocks_for(*prefixes, *[rollout.response] * count)
            return not held.fit_in(blocks)

        return Decoding(bisect_left(counts, True, key=is_too_many), wanted, blocks=blocks)

    def problem(self, budget: Budget) -> str:
        """Returns the refusal that the run would get as it starts, if any."""
        try:
            for rollout in self._work.rollouts:
                LongestRequests(self.footprint).check(rollout.prompt, rollout.response, budget)
        except InputError as refusal:
            # It ends with advice for a cache of a given size, which a search does better.
            return str(refusal).partition(";")[0]
        return ""

    def share_of(self, rollout: Sequences) -> int:
        return rollout.share_of(self.replicas)

    def _blocks(self, rollout: Sequences, budget: Budget) -> Blocks:
        footprint, share = self.footprint, self.share_of(rollout)
        longest = [footprint.blocks_for(r.prompt - 1, r.response) for r in self._work.rollouts]
        least = Blocks(*map(max, zip(*longest, strict=True)))
        is_pooled = self._work.has_pool and rollout is self._work.rollouts[0]
        is_dealt_at_once = self.replicas == 1 or share - rollout.group_size < self._max_running
        if is_pooled or not (self._work.has_one_turn and is_dealt_at_once):
            # More requests will come, of lengths that are not known, so it takes all that it may.
            return budget.divide(least, footprint.most_blocks(self._most_held))
        running = min(share, self._max_running)
        prefixes = [rollout.prompt - 1] * min(rollout.groups_in(share), running)
        most = footprint.without_waiting(prefixes, [rollout.response] * running)
        return budget.divide(least, most)

    def _allowed(self, free: float) -> float:
        """Returns the bytes that the generator would give its cache, with so many free."""
        role = self._role
        if self._fixed_bytes is not None:
            return self._fixed_bytes
        if (given := role.sampling.inference_dynamic_batching_buffer_size_gb) is not None:
            return given * 2**30
        if self._hardware.is_cpu:
            return CPU_CACHE_BYTES
        if role.model.deterministic_mode and role.megatron.get("moe_router_dtype") == "fp64":
            return STEADY_CACHE_SHARE * self._hardware.memory
        return gpu_cache_bytes(max(int(free), 0))


@dataclass(frozen=True)
class GenerationPasses:
    """Every method returns bytes on one rank. `samples` are those that its replica is dealt."""

    model: Architecture
    role: GeneratorRole
    hardware: Hardware
    prefills_only_prompts: bool  # Episodes add observations, and a pool its carried tokens.

    def of_rollout(self, rollout: Sequences, samples: int, stage: int) -> PartSizes:
        rows = self._rows(samples)
        prompts = min(rollout.groups_in(samples), self._max_running) * (rollout.prompt - 1)
        is_full = not self.prefills_only_prompts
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
        """Decode graphs last for the whole run, and there is one for each size of batch."""
        if not self.role.sampling.decode_graphs:
            return 0
        rows, logits = self._rows(samples), self._logits_a_row(stage)
        numbers = layers_of(self.model, self.role.layout, stage)
        own = [self.model.layer_specs[number] for number in numbers]
        if not self.hardware.is_cpu:  # CUDA's graphs share one pool, which the largest sizes.
            return rows * (max(layers.inference_bytes(one, self._on) for one in set(own)) + logits)
        # On a CPU, experts read their counts back, which a tape cannot.
        if self.model.experts or self.role.backend.is_vllm:
            return 0
        sizes = {bucket(size) for size in range(1, min(rows, MOST_TAPED_ROWS) + 1)}
        return sum(sizes) * (sum(layers.all_bytes(layer, self._on) for layer in own) + logits)

    def _rows(self, samples: int) -> int:
        """A pipeline decodes its sequences in a batch for each stage."""
        depth = self.role.layout.pipeline_model_parallel_size
        return bucket(-(-min(samples, self._max_running) // depth))

    def _logits_a_row(self, stage: int) -> int:
        layout = self.role.layout
        is_last = stage == layout.pipeline_model_parallel_size - 1
        width = self._on.width + 8 * bool(self.model.logit_cap)  # A cap takes two copies in fp32.
        return is_last * vocabulary_rows(self.model, self.role) * width

    def _packed_weights(self, stage: int) -> float:
        """A CPU decodes with a repacked copy of each matrix, unless it has bf16 instructions."""
        if not self.hardware.is_cpu or self.role.backend.is_vllm:
            return 0
        if self.role.model.bf16 and (has_native_bf16() or not can_prepack_bf16()):
            return 0
        model, layout = self.model, self.role.layout
        is_also_output = model.tied and layout.pipeline_model_parallel_size == 1
        table = vocabulary_rows(model, self.role) * model.hidden_size * self._on.width
        embedding = table if stage == 0 and not is_also_output else 0
        return weight_bytes(model, self.role, stage) - embedding

    @property
    def _max_running(self) -> int:
        return self.role.sampling.inference_dynamic_batching_max_requests

    @cached_property
    def _on(self) -> layers.Sharding:
        tp = self.role.layout.tensor_model_parallel_size
        return layers.Sharding(self.model.hidden_size, number_bytes(self.role), tp)
