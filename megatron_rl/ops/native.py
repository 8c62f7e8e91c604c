"""Loads the compiled kernels."""

import ctypes
import os
from ctypes import c_double, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch

ABI_VERSION = 1

# Pointers, integers and doubles. Each kernel also takes is_bfloat16 and the number of threads.
_SIGNATURES = {
    "differentiate_logits": "pppiid",
    "gumbel_draw": "ppppiiiidi",
    "paged_attention": "ppppppppiiiii",
    "rms_norm": "pppiid",
    "rms_norm_backward": "pppppiid",
    "rotate": "ppppiiiii",
    "segment_attention": "pppppppppiiii",
    "summarise_logits": "pppiid",
    "swiglu": "ppii",
    "swiglu_backward": "pppii",
}
_C_TYPES = {"p": c_void_p, "i": c_int64, "d": c_double}


@dataclass(frozen=True)
class Kernels:
    """The library, or else why there is none."""

    library: ctypes.CDLL | None
    problem: str = ""


@cache
def cpu_kernels() -> Kernels:
    if os.environ.get("MEGATRON_RL_KERNELS") == "0":
        return Kernels(None, "turned off by MEGATRON_RL_KERNELS=0")
    spec = find_spec("megatron_rl.ops._cpu_kernels")
    if spec is None or spec.origin is None:
        return Kernels(None, "not built; install a C++ compiler, then reinstall the package")
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        return Kernels(None, f"built but not loadable ({error}); reinstall the package")
    if library.abi_version() != ABI_VERSION:
        return Kernels(None, "built from other sources; reinstall the package")
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_C_TYPES[kind] for kind in signature + "ii"], None
    return Kernels(library)


def has_kernels(tensor: torch.Tensor) -> bool:
    supported = tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)
    return supported and cpu_kernels().library is not None


def launch(name: str, first: torch.Tensor, *others: torch.Tensor | float | None) -> None:
    """Runs a kernel for the dtype of `first`. The caller answers for shapes and strides."""
    getattr(cpu_kernels().library, name)(
        first.data_ptr(),
        *[value.data_ptr() if isinstance(value, torch.Tensor) else value for value in others],
        first.dtype == torch.bfloat16,
        torch.get_num_threads(),
    )
