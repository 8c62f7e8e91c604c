"""CUDA graphs: a capture notes the calls, and a replay makes them on the same memory."""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only

from tests.support.pretend_gpu.counts import count_launch
from tests.support.pretend_gpu.state import CPU, device_of, off, setting, storage_of, thread
from tests.support.pretend_gpu.transfers import synchronize

_LIVE = weakref.WeakSet()


class Graph:
    def __init__(self, keep_graph=False):
        self.reset()
        _LIVE.add(self)

    def reset(self):
        self.calls = None
        self.groups = set()  # Those whose collectives it holds.
        self.allocated = set()  # The storages that were made during its capture.

    def pool(self):
        self._check_captured("pool")
        return (0, 1)

    def replay(self):
        self._check_captured("replay")
        if thread.capture is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        count_launch("graph.replay")
        with off(), torch.inference_mode():
            for function, args, kwargs in self.calls:
                function(*args, **kwargs)

    def record(self, function, args, kwargs):
        with off():
            self.calls.append((function, *tree_map_only(torch.Tensor, _fixed, (args, kwargs))))

    def owns(self, tensor):
        return storage_of(tensor) in self.allocated

    def _check_captured(self, method):
        if self.calls is None:
            raise RuntimeError(
                f"Called CUDAGraph::{method} without a preceding successful capture."
            )


def _fixed(tensor):
    """A graph holds addresses and scalars, so it does not follow a tensor that moves."""
    return tensor.clone() if device_of(tensor) is CPU and not tensor.dim() else tensor.detach()


@contextmanager
def capturing(cuda_graph, *_, **__):
    if cuda_graph.calls is not None:
        raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
    synchronize()
    cuda_graph.calls = []
    try:
        with setting("capture", cuda_graph):
            yield
    except BaseException:
        cuda_graph.reset()
        raise
    with off():
        for storage in cuda_graph.allocated:
            storage.fill_(255)  # A capture computes nothing. These bytes read as NaN, or as -1.


def check_shutdown(group):
    """NCCL keeps a communicator until its graphs are gone (pytorch/pytorch#115388)."""
    if count := sum(group in graph.groups for graph in _LIVE):
        raise RuntimeError(
            f"NCCL would hang in shutdown: {count} live CUDA graphs hold this group's collectives"
        )


def check_exit():
    """Call it after the exit handlers have run."""
    if count := sum(bool(graph.groups) for graph in _LIVE):
        raise RuntimeError(
            f"NCCL would hang at exit: {count} live CUDA graphs hold its collectives"
        )
