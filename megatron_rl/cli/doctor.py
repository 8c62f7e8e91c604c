"""`megatron-rl doctor`."""

import platform
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version

from megatron_rl import __version__
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.config.parser import Parser
from megatron_rl.errors import InputError
from megatron_rl.util.secrets import masked
from megatron_rl.util.text import excerpt


def main(argv: Sequence[str]) -> int:
    """Fails only where training could not run; a missing extra is advice."""
    Parser(
        prog="megatron-rl doctor",
        description="Show what is installed and used, and how to mend what is not.",
    ).parse_args(argv)
    silence_libraries()
    checks: dict[str, Callable[[], str]] = {
        "megatron_rl": lambda: f"{__version__}, on Python {platform.python_version()}",
        "torch": lambda: import_module("torch").__version__,
        "transformers": lambda: import_module("transformers").__version__,
        "megatron-core": _megatron,
        "devices": _devices,
        "C++ kernels": lambda: _kernels("cpu"),
        "CUDA kernels": lambda: _kernels("cuda"),
        "ops": _ops,
        "chunked delta rule": _chunked_rule,
        "Transformer Engine": lambda: _optional("transformer_engine"),
        "Apex": lambda: _optional("apex"),
        "vLLM": _vllm,
    }
    status = 0
    for name, check in checks.items():
        try:
            finding = check()
        except InputError as error:
            finding, status = str(error), 1
        except Exception as error:
            finding, status = f"BROKEN ({excerpt(repr(error), 200)}); reinstall it", 1
        print(f"{name:<20}{masked(finding)}", flush=True)
    return status


def _megatron() -> str:
    from megatron_rl.backends.megatron.compat import megatron_version

    return megatron_version()


def _devices() -> str:
    import torch

    from megatron_rl.runtime.device import current_device, describe, has_native_bf16

    precision = f"default precision {'bf16' if has_native_bf16() else 'fp32'}"
    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} x {describe(current_device())}, NCCL, {precision}"
    why = "no GPU is visible" if torch.version.cuda else "this torch is built without CUDA"
    return f"CPU with {torch.get_num_threads()} threads, gloo, {precision} ({why})"


def _kernels(device: str) -> str:
    import torch

    from megatron_rl.ops.native import cpu_kernels, cuda_kernels

    problem = (cuda_kernels() if device == "cuda" else cpu_kernels()).problem
    if problem:
        return f"the slower torch references stand in: {problem}"
    return "used" if device == "cpu" or torch.cuda.is_available() else "built, but there is no GPU"


def _ops() -> str:
    """Returns a line for each op, with its implementation on this rank's device."""
    import torch

    from megatron_rl.ops.selector import OPS, best_implementation, implementation
    from megatron_rl.runtime.device import current_device

    device = current_device()
    lines = [f"{op}: {implementation(op, device, torch.float32)}" for op in OPS]
    if problem := best_implementation(device)[1]:
        lines.append(f"({problem})")
    return f"\n{'':<20}".join(lines)


def _chunked_rule() -> str:
    """Returns what trains and prefills gated delta layers in bf16."""
    import torch

    from megatron_rl.ops.chunked_delta import fla_problem
    from megatron_rl.runtime.device import current_device

    try:
        problem = fla_problem(current_device(), torch.bfloat16)
    except InputError as error:  # Other models train all the same.
        return f"none, so models with gated delta layers are refused: {error}"
    return f"torch ({problem})" if problem else "fla in bf16, and torch in fp32"


def _optional(package: str) -> str:
    from megatron_rl.backends.megatron.libraries import problem_with

    problem = problem_with(package)
    return f"not used: {problem}" if problem else "used"


def _vllm() -> str:
    from megatron_rl.backends.vllm.requirements import installation_problems

    return next(installation_problems(), "") or f"{version('vllm')}, for --rollout-backend vllm"
