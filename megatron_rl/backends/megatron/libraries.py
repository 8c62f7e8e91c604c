"""Transformer Engine and NVIDIA's Apex, which are used where they work."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch

from megatron_rl.config import ModelSettings
from megatron_rl.config.peer_flags import PASS_THROUGH
from megatron_rl.config.settings import flag_name
from megatron_rl.util.text import excerpt

# What must import for each to be of use, and how to get it.
_PACKAGES = {
    "transformer_engine": (
        ["transformer_engine.pytorch"],
        "pip install --no-build-isolation '.[te]', or use NVIDIA's PyTorch container",
    ),
    "apex": (
        ["apex.optimizers", "amp_C"],
        "build github.com/NVIDIA/apex with its CUDA extensions (the `apex` that pip finds by "
        "name is unrelated), or use NVIDIA's PyTorch container",
    ),
}
_BROKEN = "it fails to import"


@cache
def problem_with(package: str) -> str:
    """Returns why the package cannot be used, and the mend. Empty if it can."""
    modules, mend = _PACKAGES[package]
    if not torch.cuda.is_available():
        return "it needs a GPU"
    if find_spec(package) is None:
        return f"not installed; {mend}"
    try:
        for module in modules:
            import_module(module)
    except Exception as error:  # A build for another CUDA fails in many ways, OSError among them.
        return f"{_BROKEN} ({excerpt(repr(error))}); {mend}"
    return ""


def hide_unusable() -> None:
    """Megatron survives a missing package, but not a broken one, nor one without its GPU."""
    for package, (modules, _) in _PACKAGES.items():
        if problem_with(package):
            for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
                del sys.modules[name]
            for module in modules:  # Megatron imports Apex's amp_C on its own.
                sys.modules[module.partition(".")[0]] = None  # type: ignore[assignment]


def library_notes() -> list[str]:
    """A package that is absent was left out on purpose, but a broken one was meant to be used."""
    problems = {package: problem_with(package) for package in _PACKAGES}
    return [f"{name} is not used: {why}" for name, why in problems.items() if _BROKEN in why]


def flags_needing_engine(settings: ModelSettings) -> list[str]:
    """Returns the given flags that cannot work without Transformer Engine."""
    given = settings.megatron
    needing = [flag_name(n) for n in given if n in PASS_THROUGH and PASS_THROUGH[n].needs]
    if "optimizer_cpu_offload" in given:  # Megatron's own optimizer then holds the masters.
        needing = [flag for flag in needing if flag != "--use-precision-aware-optimizer"]
    if "layernorm" in (settings.layout.recompute_modules or ()):
        needing.append("--recompute-modules layernorm")
    if settings.model.transformer_impl == "transformer_engine":
        needing.append("--transformer-impl transformer_engine")
    return needing
