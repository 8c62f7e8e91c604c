"""The parts of a rank's memory, the device that holds them, and the estimate made of them."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import torch

from megatron_rl.engine.capacity import Blocks

GB = 2**30
GPU_RESERVE = 4 * GB  # For the CUDA context, NCCL's buffers, and the allocator's fragments.
CPU_RESERVE = 0.6 * GB  # A process takes about so much once it has imported torch and Megatron.
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Part(StrEnum):
    WEIGHTS = "weights"
    ADAPTER = "adapter"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    CRITIC = "critic"
    CRITIC_OPTIMIZER = "critic's gradients and optimizer"
    REFERENCE = "KL reference"
    TEACHER = "teacher"
    GENERATOR_COPY = "generator's copy"
    REWARD_MODEL = "reward model"
    VISION_TOWER = "vision tower"
    IMAGE_FEATURES = "images' features"
    GRAPHS = "decode graphs"
    PACKED_WEIGHTS = "packed weights"
    CHECKPOINT_COPY = "checkpoint copy"
    WAITING_SAMPLES = "waiting samples"
    ACTIVATIONS = "activations"
    LOGITS = "logits"
    KV_CACHE = "KV cache"


PartSizes = Mapping[Part, float]  # In bytes.


def added(*several: PartSizes) -> dict[Part, float]:
    """Returns the sum of each part that takes any memory."""
    sums = {part: sum(parts.get(part, 0) for parts in several) for part in Part}
    return {part: size for part, size in sums.items() if size}


def total(parts: PartSizes) -> float:
    return sum(parts.values())


@dataclass(frozen=True)
class Hardware:
    """A rank's device, with sizes in bytes. `reserve` is what it needs beside the run's tensors."""

    device: torch.device
    memory: float
    reserve: float

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def usable(self) -> float:
        return self.memory - self.reserve


@dataclass(frozen=True)
class RoleMemory:
    """What the fullest rank holds at the fullest moment of training, or of generation."""

    parts: PartSizes
    # What a rank with a GPU keeps in host memory then.
    host: PartSizes = field(default_factory=dict)
    stage: int = 0  # That rank's place in the role's pipeline.

    @property
    def peak(self) -> float:
        return total(self.parts)


@dataclass(frozen=True)
class Decoding:
    """The sequences of one replica, if every response runs to its limit."""

    at_once: int
    wanted: int  # With a cache of any size and no limit on requests, so many would run.
    problem: str = ""  # Why the run would be refused, if the cache is too small for it.
    blocks: Blocks = field(default_factory=Blocks)  # The cache's.


@dataclass(frozen=True)
class Estimate:
    """A run that does not train, or does not generate, has None for that role."""

    hardware: Hardware
    trainer: RoleMemory | None
    generator: RoleMemory | None
    micro_batch_tokens: int | None
    decoding: Decoding | None

    @property
    def peak(self) -> float:
        """A rank gives up the working memory of one role before it takes that of the other."""
        return max(role.peak for role in (self.trainer, self.generator) if role)

    @property
    def host(self) -> PartSizes:
        return max((role.host for role in (self.trainer, self.generator) if role), key=total)

    @property
    def fits(self) -> bool:
        return self.peak <= self.hardware.usable and not (self.decoding and self.decoding.problem)


def gpu(memory: float) -> Hardware:
    return Hardware(torch.device("cuda"), memory, GPU_RESERVE)


def share_of_this_machine(ranks: int) -> Hardware:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # Without a limit, the file is absent or says "max".
        memory = min(memory, int(_CONTAINER_LIMIT.read_text(encoding="ascii")))
    return Hardware(torch.device("cpu"), memory / ranks, CPU_RESERVE)


def hardware_of(device: torch.device) -> Hardware:
    """Returns what this rank has."""
    if device.type == "cuda":
        return gpu(torch.cuda.get_device_properties(device).total_memory)
    return share_of_this_machine(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
