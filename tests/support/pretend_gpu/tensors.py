"""Python's view of a tensor: its device, its moves, and the functions that make one."""

from functools import wraps

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from tests.support.pretend_gpu.state import (
    CPU,
    UNKNOWN,
    device_of,
    is_card,
    is_pinned,
    label,
    off,
    on_card,
    pin,
    resolve,
    setting,
    tensors_in,
    thread,
)
from tests.support.pretend_gpu.transfers import check_arrived, synchronize

_Real = torch._C.TensorBase
_real_device, _real_deepcopy = _Real.device.__get__, Tensor.__deepcopy__
_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_WITHOUT_LIKE = ("arange", "randperm", "eye", "linspace", "empty_strided", "scalar_tensor")


def _device(tensor):
    device = device_of(tensor)
    return device if is_card(device) and not thread.is_off else _real_device(tensor)


def _to(tensor, *args, **kwargs):
    if thread.is_off:
        return _Real.to(tensor, *args, **kwargs)
    options = {"copy": kwargs.pop("copy", False)}
    device, dtype, non_blocking, memory_format = _parse_to(*args, **kwargs)
    if memory_format:
        options["memory_format"] = memory_format
    origin, dtype = tensor.device, dtype or tensor.dtype
    target = origin if device is None else resolve(device)
    if target == origin:
        return _Real.to(tensor, dtype, **options)
    if "meta" in (origin.type, target.type):
        result = _Real.to(tensor, "meta" if target.type == "meta" else CPU, dtype, **options)
        return label(result, CPU)
    with setting("destination", target):
        result = _Real.to(tensor, dtype, non_blocking, **options | {"copy": True})
    if result.grad_fn:  # Autograd sees only a copy, and would leave the gradient where it is.
        result.grad_fn.register_hook(lambda grads, _: (_moved(grads[0], origin),))
    return result


def _moved(grad, device):
    return None if grad is None else label(grad.to(device, copy=True), resolve(device))


def _parse_to(*args, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and isinstance(args[0], int):  # torch would ask which accelerator it is built for.
        args = (resolve(args[0]), *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = resolve(kwargs["device"])
    return torch._C._nn._parse_to(*args, **kwargs)


def _factory(real, is_like=False):
    """`is_like`: the first argument is a tensor, whose device is the default."""

    @wraps(real)
    def make(*args, **kwargs):
        if thread.is_off:
            return real(*args, **kwargs)
        device = _asked_device(kwargs, args[0] if is_like else kwargs.get("out"))
        if device.type == "meta":
            return real(*args, **kwargs)
        pins = kwargs.pop("pin_memory", False)
        if pins and device is not CPU:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        with setting("destination", device):
            result = real(*args, **kwargs | {"device": CPU})
        return pin(result) if pins else result

    return make


def _from_data(real, is_method=False):
    """These build a tensor on the host, and then move it."""

    @wraps(real)
    def make(*args, **kwargs):
        if thread.is_off:
            return real(*args, **kwargs)
        data = args[is_method] if len(args) > is_method else kwargs["data"]
        default = args[0] if is_method else data if isinstance(data, Tensor) else None
        device = _asked_device(kwargs, default)
        if device.type == "meta":
            return real(*args, **kwargs)
        if isinstance(data, Tensor) and real.__name__ == "as_tensor":
            return data.to(device, args[1] if len(args) > 1 else kwargs.get("dtype"))
        if isinstance(data, list | tuple) and any(map(on_card, tensors_in(data[:1]))):
            synchronize()
        pins, needs_grad = kwargs.pop("pin_memory", False), kwargs.pop("requires_grad", False)
        with off():
            result = real(*args, **kwargs | {"device": CPU})
        result = label(result, device_of(data) if isinstance(data, Tensor) else CPU).to(device)
        return (pin(result) if pins else result).requires_grad_(needs_grad)

    return make


def _asked_device(kwargs, like):
    if kwargs.get("device") is not None:
        return resolve(kwargs["device"])
    if like is not None:
        return resolve(like.device)
    defaults = [m.device for m in _get_current_function_mode_stack() if type(m) is DeviceContext]
    return resolve(defaults[-1]) if defaults else CPU


def _numpy(tensor, *, force=False):
    if on_card(tensor) and not force:
        raise TypeError(
            f"can't convert {tensor.device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    tensor = tensor.cpu()
    with off():
        return _Real.numpy(tensor, force=force)


def _tolist(tensor):
    if on_card(tensor):
        synchronize()
    check_arrived(tensor)
    with off():
        return _Real.tolist(tensor)


def _pin_memory(tensor, device=None):
    if on_card(tensor):
        raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
    return tensor if is_pinned(tensor) else pin(label(tensor.clone(), CPU))


def _type(tensor, dtype=None, *args, **kwargs):
    if dtype is not None:
        return _Real.type(tensor, dtype, *args, **kwargs)
    name = _Real.type(tensor)
    return name.replace("torch.", "torch.cuda.") if on_card(tensor) else name


def _deepcopy(tensor, memo):
    with off():
        return label(_real_deepcopy(tensor, memo), device_of(tensor))


def _cuda(tensor, device=None, non_blocking=False, **options):
    return tensor.to("cuda" if device is None else device, non_blocking=non_blocking, **options)


def _type_as(tensor, other):
    return tensor.to(other.dtype) if device_of(other) is UNKNOWN else tensor.to(other)


def install():
    _device_constructors()  # It caches the functions that it finds now.
    Tensor.device, Tensor.is_cuda = property(_device), property(on_card)
    Tensor.is_cpu = property(lambda tensor: tensor.device == CPU)
    Tensor.get_device = lambda tensor: tensor.device.index if on_card(tensor) else -1
    Tensor.to, Tensor.cuda, Tensor.type, Tensor.type_as = _to, _cuda, _type, _type_as
    Tensor.cpu = lambda tensor, **options: tensor.to(CPU, **options)
    Tensor.pin_memory, Tensor.is_pinned = _pin_memory, is_pinned
    Tensor.numpy, Tensor.tolist, Tensor.__deepcopy__ = _numpy, _tolist, _deepcopy
    Tensor.record_stream = lambda tensor, stream: None
    for name in (*_FACTORIES, *_WITHOUT_LIKE):
        setattr(torch, name, _factory(getattr(torch, name)))
    for name in _FACTORIES:
        setattr(torch, f"{name}_like", _factory(getattr(torch, f"{name}_like"), is_like=True))
    for name in ("new_empty", "new_zeros", "new_ones", "new_full"):
        setattr(Tensor, name, _factory(getattr(_Real, name), is_like=True))
    torch.tensor, torch.as_tensor = _from_data(torch.tensor), _from_data(torch.as_tensor)
    Tensor.new_tensor = _from_data(_Real.new_tensor, is_method=True)
