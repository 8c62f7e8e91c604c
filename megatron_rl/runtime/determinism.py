"""The settings of torch and of NVIDIA's libraries under which a run repeats to the bit."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch
import torch.utils.deterministic

from megatron_rl.errors import RunError

# The libraries read these as they start. A value that the user has set stays.
_GPU_VARIABLES = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_ALGO": "Ring",  # NVLink switches add up in an order of their own.
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
}
_REFUSED_OP = re.compile(r"(.+?) does not have a deterministic implementation")
_WAY_OUT = "or pass --no-deterministic-mode"


@contextmanager
def arithmetic(*, is_deterministic: bool) -> Iterator[None]:
    """Sets the process up for a run, and restores it afterwards. Enter it before NCCL starts."""
    with ExitStack() as stack:
        # cuBLAS would add up the parts of a long sum in bf16.
        products = torch.backends.cuda.matmul
        _set_within(stack, products, "allow_bf16_reduced_precision_reduction", False)
        if is_deterministic:
            stack.enter_context(deterministic_algorithms(True))
            # Nothing reads memory before writing it, and filling would touch the whole KV cache.
            _set_within(stack, torch.utils.deterministic, "fill_uninitialized_memory", False)
            _set_within(stack, torch.backends.cudnn, "benchmark", False)
        if is_deterministic and torch.cuda.is_available():
            for name in _GPU_VARIABLES.keys() - os.environ.keys():
                os.environ[name] = _GPU_VARIABLES[name]
                stack.callback(os.environ.pop, name, None)
        yield


@contextmanager
def deterministic_algorithms(are_on: bool) -> Iterator[None]:
    were_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    if (were_on, only_warned) == (are_on, False):
        yield
        return
    inductor = import_module("torch._inductor.config")  # torch also sets inductor's own flag.
    compiled_so = getattr(inductor, "deterministic", None)
    torch.use_deterministic_algorithms(are_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(were_on, warn_only=only_warned)
        if compiled_so is not None:
            inductor.deterministic = compiled_so  # type: ignore[attr-defined]


@contextmanager
def naming_the_flag() -> Iterator[None]:
    """Rewords torch's refusal of an op, which advises a call that the user never made."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            if refused := _REFUSED_OP.match(str(cause)):
                raise RunError(
                    f"torch's {refused[1].rpartition(': ')[2]} has no deterministic form, so the "
                    f"run could not repeat or resume to the bit; use another op, {_WAY_OUT}"
                ) from error
            if "CUBLAS_WORKSPACE_CONFIG" in str(cause):  # Older releases read it only once.
                raise RunError(
                    "cuBLAS cannot repeat its sums; set CUBLAS_WORKSPACE_CONFIG=:4096:8 before "
                    f"this process first uses the GPU, {_WAY_OUT}"
                ) from error
            cause = cause.__cause__ or cause.__context__
        raise


def _set_within(stack: ExitStack, owner: Any, name: str, value: bool) -> None:
    if getattr(owner, name) != value:
        stack.callback(setattr, owner, name, not value)
        setattr(owner, name, value)
