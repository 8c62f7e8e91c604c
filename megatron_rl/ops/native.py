"""Loads the compiled kernels."""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch

ABI_VERSION = 1

_CPU_SIGNATURES = {
    "gumbel_draw": [*[c_void_p] * 4, *[c_int64] * 5, c_double, c_int64, c_int64],
    "paged_attention": [*[c_void_p] * 6, *[c_int64] * 8],
}


@dataclass(frozen=True)
class Kernels:
    """The library, or else why there is none."""

    library: ctypes.CDLL | None
    problem: str = ""


@cache
def cpu_kernels() -> Kernels:
    spec = find_spec("megatron_rl.ops._cpu_kernels")
    if spec is None or spec.origin is None:
        return Kernels(None, "not built; install a C++ compiler, then reinstall the package")
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        return Kernels(None, f"built but not loadable ({error}); reinstall the package")
    if library.abi_version() != ABI_VERSION:
        return Kernels(None, "built from other sources; reinstall the package")
    for name, argument_types in _CPU_SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = argument_types, None
    return Kernels(library)


def float_kernels_for(tensor: torch.Tensor) -> ctypes.CDLL | None:
    """The library, where it can take this tensor."""
    supported = tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)
    return cpu_kernels().library if supported else None
