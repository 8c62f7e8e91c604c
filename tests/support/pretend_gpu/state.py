"""Which device a tensor is said to be on, and what each thread is doing."""

import threading
from contextlib import contextmanager
from functools import cache

import torch

CPU = torch.device("cpu")
# C++ code, such as a backward formula, makes tensors with another's real device, which is always
# the CPU. Those take the device of the first card tensor that they meet.
UNKNOWN = None
storage_of = torch._C.TensorBase.untyped_storage


class _Thread(threading.local):
    index = 0  # A new thread is on GPU 0, as in CUDA.
    capture = None  # The graph that is being captured.
    destination = UNKNOWN  # Of the factory or the `to` that is running.
    is_off = False


thread = _Thread()


def device_of(tensor):
    """Returns `CPU`, `UNKNOWN` or a card. Each is one object, so `is` compares them."""
    if tensor.layout is not torch.strided:
        return CPU
    return getattr(storage_of(tensor), "pretend_device", CPU)


def label(tensor, device):
    if tensor.layout is torch.strided:
        storage_of(tensor).pretend_device = device
    return tensor


def is_card(device):
    return device is not CPU and device is not UNKNOWN


def on_card(tensor):
    return not thread.is_off and is_card(device_of(tensor))


def is_pinned(tensor):
    return getattr(storage_of(tensor), "pretend_pinned", False)


def pin(tensor):
    storage_of(tensor).pretend_pinned = True
    return tensor


def resolve(device):
    """Returns the one object for a device, however it is written."""
    if isinstance(device, int):
        return _card(device)
    device = torch.device(device)
    if device.type == "cuda":
        return _card(thread.index if device.index is None else device.index)
    return CPU if device.type == "cpu" else device


@cache
def _card(index):
    return torch.device("cuda", index)


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


@contextmanager
def setting(name, value):
    before = getattr(thread, name)
    setattr(thread, name, value)
    try:
        yield
    finally:
        setattr(thread, name, before)


@contextmanager
def off():
    """Inside, tensors are the CPU tensors that they really are."""
    with setting("is_off", True), torch._C._DisableTorchDispatch():
        yield
