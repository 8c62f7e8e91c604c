"""Chooses each op's implementation: its torch reference, C++ or Triton.

An op and its reference are in `ops/`. `ops/cpu/NAME.py` and `ops/triton/NAME.py` have its kernels,
as functions that take the same arguments in both. Some short calls of C++ share a file.
"""

import os
import re
from enum import StrEnum
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from megatron_rl.errors import InputError
from megatron_rl.ops.native import cpu_kernels


class Implementation(StrEnum):
    REFERENCE = "torch"
    CPP = "C++"
    TRITON = "Triton"


_BOTH = (Implementation.CPP, Implementation.TRITON)
OPS: dict[str, tuple[Implementation, ...]] = {
    "paged_attention": _BOTH,
    "segment_attention": (Implementation.CPP,),  # On a GPU, the reference runs FlashAttention.
    "gated_delta": _BOTH,  # These go token by token. Training takes a chunked rule.
    "gumbel_draw": _BOTH,
    "sampling_floor": _BOTH,
    "top_tokens": (Implementation.CPP,),
    "logit_blocks": _BOTH,
    "rowwise": _BOTH,
    "invariant_linear": _BOTH,
    "linear": (Implementation.CPP,),
    "experts": (Implementation.TRITON,),  # The reference is Megatron's own layer.
    "grouped_linear": (Implementation.TRITON,),
    "permute": (Implementation.TRITON,),
}
_OLDEST_TRITON = (3, 6)  # It comes with torch 2.10.
_PACKAGES = {Implementation.CPP: "cpu", Implementation.TRITON: "triton"}
_SHARED_CPU_FILES = {
    "paged_attention": "attention",
    "segment_attention": "attention",
    "gated_delta": "attention",
    "gumbel_draw": "logits",
    "sampling_floor": "logits",
    "top_tokens": "logits",
    "logit_blocks": "logits",
    "invariant_linear": "linear",
}
WIDEST_GPU_HEAD = 256  # For Triton's attention, and for FlashAttention too.
_HEAD_SIZES = {
    Implementation.CPP: range(16, 4096, 16),
    Implementation.TRITON: range(1, WIDEST_GPU_HEAD + 1),
}


def implementation(
    op: str, device: torch.device, dtype: torch.dtype, head_size: int | None = None
) -> Implementation:
    best = best_implementation(device)[0]
    if best not in OPS[op] or dtype not in (torch.float32, torch.bfloat16):
        return Implementation.REFERENCE
    return best if head_size is None or head_size in _HEAD_SIZES[best] else Implementation.REFERENCE


def kernels_for(op: str, tensor: torch.Tensor, head_size: int | None = None) -> Any:
    """Returns the module with the op's kernels for this tensor, or None for the reference."""
    return module_of(op, implementation(op, tensor.device, tensor.dtype, head_size))


@cache
def module_of(op: str, chosen: Implementation) -> Any:
    package = _PACKAGES.get(chosen)
    file = _SHARED_CPU_FILES.get(op, op) if chosen is Implementation.CPP else op
    return import_module(f"megatron_rl.ops.{package}.{file}") if package else None


@cache
def best_implementation(device: torch.device) -> tuple[Implementation, str]:
    """Returns what this device's ops prefer, and the reason if that is only the references."""
    asked = os.environ.get("MEGATRON_RL_KERNELS") or "1"
    if asked not in ("0", "1", "triton"):
        raise InputError(f"MEGATRON_RL_KERNELS={asked} is not known; use 0, 1 or triton")
    if asked == "0":
        return Implementation.REFERENCE, "turned off by MEGATRON_RL_KERNELS=0"
    if asked == "triton" or device.type != "cpu":
        best, problem = Implementation.TRITON, _triton_problem(device)
    else:
        best, problem = Implementation.CPP, cpu_kernels().problem
    if problem and asked == "triton":
        raise InputError(f"MEGATRON_RL_KERNELS=triton cannot work here: {problem}")
    return Implementation.REFERENCE if problem else best, problem


def release_of(version: str) -> tuple[int, ...]:
    """Returns a version's first three numbers, without what a local build appends."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _triton_problem(device: torch.device) -> str:
    if find_spec("triton") is None:
        return "Triton is not installed; pip install triton"
    found = import_module("triton").__version__
    if release_of(found) < _OLDEST_TRITON:
        return f"Triton {found} cannot compile the kernels; install torch 2.10 or later"
    if device.type == "cuda":
        is_recent = torch.cuda.get_device_capability(device) >= (8, 0)
        return "" if is_recent else "the Triton kernels need compute capability 8.0 or later"
    if device.type == "cpu" and import_module("triton").knobs.runtime.interpret:
        return ""
    return "without a GPU, Triton needs TRITON_INTERPRET=1"
