"""Lets unmodified megatron-core run without a GPU.

Where CUDA is absent, each `megatron.core` module gets a stand-in for its global `torch`, in which
CUDA means the CPU. No other code sees the stand-in, and a GPU needs only two names mended.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, wraps
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from megatron_rl.backends.megatron.libraries import hide_unusable, problem_with
from megatron_rl.ops.invariant_math import accurate_norm, sigmoid

_CPU = torch.device("cpu")
_FACTORIES = ("arange", "as_tensor", "empty", "empty_like", "full", "ones", "tensor", "zeros")


@cache
def install() -> None:
    hide_unusable()
    if not torch.cuda.is_available():
        _patch_tensor_methods()
    sys.meta_path.insert(0, _AdaptOnImport())
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and module is not None:
            _adapt(module)


def megatron_version() -> str:
    install()
    return import_module("megatron.core").__version__


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(self._module, name)
        return value


class _NoStream:
    """Stands for a stream or an event. CPU work is done by the time it returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., None]:
        return _do_nothing

    def record_event(self) -> "_NoStream":
        return self


class _DeviceType(type):
    """Keeps `isinstance(x, torch.device)` true while `torch.device("cuda")` gives the CPU."""

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        return _CPU if args and _is_cuda(args[0]) else torch.device(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.device)


class _TwoDevices(TorchFunctionMode):
    """A tensor claims to be on a GPU, unless it stems from a call of `cpu()`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_on_host = bool(args) and hasattr(args[0], "_is_on_host")
        if getattr(function, "__self__", None) is torch.Tensor.is_cuda:
            return not is_on_host
        if function is torch.Tensor.pin_memory:
            return args[0]
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and (is_on_host or function is torch.Tensor.cpu):
            vars(result)["_is_on_host"] = True
        return result


def _with_two_devices(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _TwoDevices():
            return function(*args, **kwargs)

    return call


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _is_cuda(device: Any) -> bool:
    return isinstance(device, int) or str(device).startswith("cuda")


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("pin_memory", None)
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return create


def _rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    torch.set_rng_state(state)


def _already_on_cpu(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    return value.numpy() if as_numpy and isinstance(value, torch.Tensor) else value


def _norm(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.norm(tensor, *args, **kwargs) if args or kwargs else accurate_norm(tensor)


@cache
def _cpu_torch() -> _Overlay:
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: _CPU,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=_rng_state,
        set_rng_state=_set_rng_state,
        synchronize=_do_nothing,
        is_current_stream_capturing=lambda: False,
        Stream=_NoStream,
        Event=_NoStream,
        current_stream=_NoStream,
        default_stream=_NoStream,
        stream=lambda stream: nullcontext(),
        nvtx=SimpleNamespace(
            range_push=_do_nothing, range_pop=_do_nothing, range=lambda *args: nullcontext()
        ),
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES}
    device = _DeviceType("device", (), {})
    return _Overlay(torch, cuda=cuda, device=device, norm=_norm, sigmoid=sigmoid, **factories)


def _adapt(module: ModuleType) -> None:
    names = vars(module)
    if module.__name__ == "megatron.core.transformer.moe.moe_utils":
        names.setdefault("te_general_gemm", None)  # Without Transformer Engine, 0.16 lacks it.
    is_optimizer_config = module.__name__ == "megatron.core.optimizer.optimizer_config"
    if is_optimizer_config and problem_with("transformer_engine"):
        names["is_te_min_version"] = lambda *args, **kwargs: False  # In 0.16 it would raise.
    if torch.cuda.is_available():
        return
    if "maybe_move_tensor_to_cpu" in names:
        names["maybe_move_tensor_to_cpu"] = _already_on_cpu
    if names.get("torch") is torch:
        names["torch"] = _cpu_torch()
    if module.__name__ == "megatron.core.jit":
        module.disable_jit_fuser()
    elif module.__name__ == "megatron.core.tensor_parallel.random":
        names.update(_get_cuda_rng_state=_rng_state, _set_cuda_rng_state=_set_rng_state)
    elif module.__name__ == "megatron.core.optimizer.cpu_offloading.hybrid_optimizer":
        # So it splits the parameters, and copies them, just as it does beside a GPU.
        hybrid = module.HybridDeviceOptimizer
        split = _with_two_devices(hybrid._get_sub_optimizer_param_groups)
        hybrid._get_sub_optimizer_param_groups = split


class _AdaptOnImport(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("megatron.core") else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            _adapt(module)

        spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def _patch_tensor_methods() -> None:
    """The stand-in for `torch` cannot replace methods, so these check who calls them."""
    real_type, real_cuda = torch.Tensor.type, torch.Tensor.cuda

    def called_by_megatron() -> bool:
        return sys._getframe(2).f_globals.get("__name__", "").startswith("megatron.core")

    def type_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(tensor, *args, **kwargs)
        if isinstance(result, str) and called_by_megatron():
            return result.replace("torch.", "torch.cuda.")
        return result

    def cuda(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return tensor if called_by_megatron() else real_cuda(tensor, *args, **kwargs)

    torch.Tensor.type = type_  # type: ignore[method-assign,assignment]
    torch.Tensor.cuda = cuda  # type: ignore[method-assign,assignment]
