"""A pretend CUDA device, on which a machine without a GPU runs the code's GPU branches.

Every tensor is a CPU tensor whose storage is labelled with the device that it is said to be on.
What CUDA would refuse is refused, and syncs and launches are counted. It cannot show races, the
order of streams, CUDA's rounding, memory use or speed.

Tests reach it through `tests.support.ranks`, with `device="cuda"`. For commands, see `__main__`.
"""

import os
import sys

import torch

from tests.support.pretend_gpu import (
    compiler,
    cuda_api,
    flash_attention,
    nccl,
    operators,
    tensors,
    triton_interpreter,
)
from tests.support.pretend_gpu.counts import counting
from tests.support.pretend_gpu.graphs import Graph, check_exit

__all__ = ["check_exit", "counting", "has_card", "install", "is_installed"]


def install():
    """Gives this process the pretend GPU, for the rest of its life."""
    if is_installed():
        return
    if "megatron.core" in sys.modules:
        raise RuntimeError("install the pretend GPU before megatron.core is imported")
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.
    # The first two import parts of torch that must see its real functions.
    for part in (triton_interpreter, flash_attention, compiler, cuda_api, tensors, nccl, operators):
        part.install()


def is_installed():
    return torch.cuda.CUDAGraph is Graph


def has_card():
    """Whether there is a real GPU."""
    return torch.cuda.is_available() and not is_installed()
