"""Loads and calls the compiled kernels, and lets a tape record calls that torch does not see."""

import ctypes
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from ctypes import c_char_p, c_double, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from itertools import groupby
from typing import Any, Self

import torch
from torch.utils._python_dispatch import _disable_current_modes

ABI_VERSION = 10

# Pointers, integers and doubles. `launch` adds the last two: is_bfloat16 and the threads.
_CPU_SIGNATURES = {
    "add_low_rank": "ppppiiii ii",
    "add_rows": "ppii ii",
    "copy_rows": "ppiiiii ii",
    "differentiate_logits": "pppiid ii",
    "gated_delta": "pppppppppiiiiii ii",
    "gumbel_draw": "ppppiiiidi ii",
    "latent_attention": "ppppppiiiiid ii",
    "nucleus_floor": "ppiidd ii",
    "pack_weight": "ppii ii",
    "packed_linear": "pppiii ii",
    "paged_attention": "ppppppppiiiiiidi ii",
    "product": "pppiiiiiii ii",
    "replay": "pi",
    "rms_norm": "pppiidd ii",
    "rms_norm_backward": "pppppiidd ii",
    "rotate": "ppppiiiii ii",
    "segment_attention": "pppppppppppiiiiid ii",
    "summarise_logits": "pppiid ii",
    "swiglu": "ppiii ii",
    "swiglu_backward": "pppiii ii",
    "thin_linear": "pppiii ii",
    "token_match": "pppppppiii",
    "top_tokens": "pppiiiid ii",
    "use_instruction_set": "i",
}
_CUDA_SIGNATURES = {"token_match": "pppppppiiip"}
_C_TYPES = {"p": c_void_p, "i": c_int64, "d": c_double}
INSTRUCTION_SETS = {"AVX2": 1, "AVX512": 2}  # InstructionSet in csrc/isa.h

# The list that a tape is recording into, if one is.
recorded_calls: ContextVar[list[Callable[[], Any]] | None] = ContextVar("calls", default=None)


@dataclass(frozen=True)
class Kernels:
    """The compiled library, or else the reason that it is missing."""

    library: ctypes.CDLL | None
    problem: str = ""


@cache
def cpu_kernels() -> Kernels:
    """They use the instruction set that torch does, which `ATEN_CPU_CAPABILITY` can lower."""
    kernels = _load("_cpu_kernels", "a C++ compiler", _CPU_SIGNATURES, None)
    if kernels.library:
        capability = torch.backends.cpu.get_cpu_capability()
        kernels.library.use_instruction_set(INSTRUCTION_SETS.get(capability, 0))
    return kernels


@cache
def cuda_kernels() -> Kernels:
    """Each returns None, or CUDA's error."""
    return _load("_cuda_kernels", "nvcc", _CUDA_SIGNATURES, c_char_p)


def _load(module: str, compiler: str, signatures: dict[str, str], result: type | None) -> Kernels:
    if os.environ.get("MEGATRON_RL_KERNELS") == "0":
        return Kernels(None, "turned off by MEGATRON_RL_KERNELS=0")
    spec = find_spec(f"megatron_rl.ops.{module}")
    if spec is None or spec.origin is None:
        return Kernels(None, f"not built; install {compiler}, then reinstall the package")
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        return Kernels(None, f"built but not loadable ({error}); reinstall the package")
    if library.abi_version() != ABI_VERSION:
        return Kernels(None, "built from other sources; reinstall the package")
    for name, signature in signatures.items():
        function = getattr(library, name)
        function.argtypes = [_C_TYPES[kind] for kind in signature.replace(" ", "")]
        function.restype = result
    return Kernels(library)


@dataclass(frozen=True)
class KernelCall:
    name: str
    arguments: tuple[Any, ...]  # Tensors are there by address alone.

    @classmethod
    def of(cls, name: str, first: torch.Tensor, *others: torch.Tensor | float | None) -> Self:
        values = [one.data_ptr() if isinstance(one, torch.Tensor) else one for one in others]
        is_bfloat16 = first.dtype == torch.bfloat16
        return cls(name, (first.data_ptr(), *values, is_bfloat16, torch.get_num_threads()))

    def __call__(self) -> None:
        getattr(cpu_kernels().library, self.name)(*self.arguments)


def launch(name: str, first: torch.Tensor, *others: torch.Tensor | float | None) -> None:
    """Runs a kernel for the dtype of `first`. The caller answers for shapes and strides."""
    run_as_one_call(KernelCall.of(name, first, *others))


def with_kernels_joined(calls: Iterable[Callable[[], Any]]) -> Iterator[Callable[[], Any]]:
    """Yields the same calls, but one for each run of the kernels that C++ can call itself."""
    library: Any = cpu_kernels().library
    for are_kernels, run in groupby(map(_with_words, calls), lambda one: isinstance(one, bytes)):
        parts: list[Any] = list(run)
        yield from [partial(library.replay, b"".join(parts), len(parts))] if are_kernels else parts


def _with_words(call: Callable[[], Any]) -> bytes | Callable[[], Any]:
    """Returns the call as `replay` of csrc/tape.cpp reads it, or else unchanged."""
    if not isinstance(call, KernelCall):
        return call
    if not (entry := getattr(cpu_kernels().library, f"{call.name}_with_words", None)):
        return call
    kinds = _CPU_SIGNATURES[call.name].translate(str.maketrans("pi", "Qq", " "))
    values = (0 if value is None else value for value in call.arguments)
    return struct.pack(f"Q{kinds}", ctypes.cast(entry, c_void_p).value, *values)


def run_as_one_call(call: Callable[[], Any]) -> None:
    """Runs a call that writes its results in place. A tape repeats it without looking inside."""
    calls = recorded_calls.get()
    if calls is None:
        call()
        return
    calls.append(call)
    token = recorded_calls.set(None)
    try:
        with _disable_current_modes():
            call()
    finally:
        recorded_calls.reset(token)
