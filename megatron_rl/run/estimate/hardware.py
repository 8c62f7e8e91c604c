"""The memory that a rank has, on the device that it runs on or on one that is planned for."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from megatron_rl.backends.megatron.memory.parts import GB, Hardware

GPU_RESERVE = 4 * GB  # For the CUDA context, NCCL's buffers, and the allocator's fragments.
CPU_RESERVE = 0.6 * GB  # A process takes about so much once it has imported torch and Megatron.
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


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
