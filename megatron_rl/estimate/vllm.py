"""What vLLM holds: its own copy of the weights, and a cache that it takes whole as it starts."""

from dataclasses import dataclass

from megatron_rl.backends.vllm.requirements import SHARE_OF_OWN_GPU
from megatron_rl.config import RunSpec
from megatron_rl.estimate.parts import GB, Hardware, Part, PartSizes
from megatron_rl.runtime.device import CPU_CACHE_BYTES, STEADY_CACHE_SHARE


@dataclass(frozen=True)
class VllmMemory:
    """In bytes, `weights` are a rank's and `whole_model` is what a sync sends."""

    spec: RunSpec
    world_size: int
    hardware: Hardware
    weights: float
    whole_model: float

    @property
    def cache(self) -> float:
        if given := self.spec.generator.sampling.inference_dynamic_batching_buffer_size_gb:
            return given * GB
        if self.hardware.is_cpu:
            return CPU_CACHE_BYTES
        if self.spec.is_colocated:
            return STEADY_CACHE_SHARE * self.hardware.memory
        return max(SHARE_OF_OWN_GPU * self.hardware.memory - self.weights, 0)

    @property
    def awake(self) -> PartSizes:
        part = Part.WEIGHTS if self.spec.placement.rollout_num_gpus else Part.GENERATOR_COPY
        return {part: self.weights, Part.KV_CACHE: self.cache}

    @property
    def asleep(self) -> PartSizes:
        """Returns what it has in host memory while its rank trains. A CPU frees nothing."""
        return self.awake if self.hardware.is_cpu else {Part.GENERATOR_COPY: self.weights}

    @property
    def kept(self) -> PartSizes:
        """Returns a rank's share of the last sync, which an off-policy run keeps on the hosts."""
        share = self.whole_model / self.spec.generating_ranks(self.world_size)
        return {Part.GENERATOR_COPY: share * self.spec.placement.is_off_policy}
