"""`torch.cuda`, as on a node of H100s."""

import inspect
import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.support.pretend_gpu import transfers
from tests.support.pretend_gpu.graphs import Graph, capturing
from tests.support.pretend_gpu.numerics import GENERATOR
from tests.support.pretend_gpu.state import off, resolve, setting, thread

_NAME, _MEMORY = "Pretend H100", 80 * 2**30
# Free and in all. The KV cache takes its size from one of these, and lies in the host's memory.
_MEMORY_FOR_CACHES = (64 * 2**20, 128 * 2**20)


class Event:
    def __init__(self, *args, **kwargs):
        self._position, self._seconds = -1, None

    def record(self, stream=None):
        self._position, self._seconds = transfers.now(), time.perf_counter()

    def synchronize(self):
        transfers.synchronize(until=self._position)

    def query(self):
        transfers.finish_copies(until=self._position)
        return True

    def wait(self, stream=None):
        pass

    def elapsed_time(self, end_event):
        return (end_event._seconds - self._seconds) * 1000


class Stream:
    """All streams are one queue, so none needs to wait for another."""

    def __init__(self, *args, **kwargs):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def synchronize(self):
        transfers.synchronize()

    def is_capturing(self):
        return thread.capture is not None

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass


class _Generators:
    """`default_generators`. A process uses one card, so they share a generator."""

    def __getitem__(self, index):
        return GENERATOR


def _set_device(device):
    thread.index = resolve(device).index


def _using_device(device):
    return nullcontext() if device is None else setting("index", resolve(device).index)


def _get_rng_state(*_, **__):
    with off():
        return GENERATOR.get_state()


_CONSTANTS = {
    "is_available": True,
    "is_bf16_supported": True,
    "get_device_capability": (9, 0),
    "get_device_name": _NAME,
    "get_device_properties": SimpleNamespace(
        name=_NAME, total_memory=_MEMORY, major=9, minor=0, multi_processor_count=132
    ),
    "mem_get_info": _MEMORY_FOR_CACHES,
    "memory_allocated": 0,
    "max_memory_allocated": 0,
    "reset_peak_memory_stats": None,
    "empty_cache": None,
    "_lazy_init": None,
    "current_stream": Stream(),
    "default_stream": Stream(),
    "stream": nullcontext(),
    "graph_pool_handle": (0, 1),
}
_FUNCTIONS = {
    "device_count": lambda: max(8, int(os.environ.get("LOCAL_WORLD_SIZE", "1"))),
    "current_device": lambda: thread.index,
    "set_device": _set_device,
    "device": _using_device,
    "synchronize": lambda device=None: transfers.synchronize(),
    "graph": capturing,
    "is_current_stream_capturing": lambda: thread.capture is not None,
    "manual_seed": GENERATOR.manual_seed,
    "manual_seed_all": GENERATOR.manual_seed,
    "initial_seed": GENERATOR.initial_seed,
    "get_rng_state": _get_rng_state,
    "set_rng_state": lambda new_state, *_, **__: GENERATOR.set_state(new_state),
    "_lazy_call": lambda function, **_: function(),
}


def _replace(name, function):
    signature = inspect.signature(getattr(torch.cuda, name))

    def checked(*args, **kwargs):
        if args or kwargs:
            signature.bind(*args, **kwargs)  # Refuses what the real function would.
        return function(*args, **kwargs)

    for module in (torch.cuda, torch.cuda.random):
        if hasattr(module, name):
            setattr(module, name, checked)


def _patch_accelerator():
    """torch's optimizers ask it, and in a build with CUDA it would reach for the driver."""
    accelerator, cuda = torch.accelerator, torch.cuda
    accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    accelerator.current_device_index = cuda.current_device
    accelerator.set_device_index = cuda.set_device
    for name in ("is_available", "device_count", "current_stream", "synchronize", "empty_cache"):
        setattr(accelerator, name, getattr(cuda, name))


def install():
    for name, value in _CONSTANTS.items():
        _replace(name, lambda *_, value=value, **__: value)
    for name, function in _FUNCTIONS.items():
        _replace(name, function)
    _patch_accelerator()
    torch.cuda.CUDAGraph, torch.cuda.Stream, torch.cuda.Event = Graph, Stream, Event
    torch.cuda.default_generators = _Generators()
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    torch._C._host_emptyCache = lambda: None
