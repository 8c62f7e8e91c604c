"""Copies between the host and the card, and the host's waits for them.

A non-blocking copy of pinned memory is in flight until the host waits. Until then, the host may
not change what it sends, nor touch what it receives.
"""

import itertools
import math
import threading
from dataclasses import dataclass

import torch

from tests.support.pretend_gpu.counts import count_sync
from tests.support.pretend_gpu.state import is_pinned, off, storage_of, thread

_IN_FLIGHT = []
_LOCK = threading.RLock()
now = itertools.count().__next__  # Orders copies and events.


@dataclass(eq=False)
class _Copy:
    buffer: torch.Tensor
    values: torch.Tensor
    is_to_host: bool
    time: int

    def finish(self):
        if self.is_to_host:
            self.buffer.copy_(self.values)
        elif not torch.equal(_bytes(self.buffer), _bytes(self.values)):
            raise RuntimeError("a pinned buffer changed while its copy to the card was in flight")


def synchronize(until=math.inf):
    """The host waits for the work that was queued before that time."""
    if thread.capture is not None:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    count_sync()
    finish_copies(until)


def finish_copies(until):
    _finish(lambda copy: copy.time < until)


def before_copy(buffer, is_to_host, non_blocking):
    """Returns whether the copy stays in flight. If not, the host has waited for it."""
    if not (non_blocking and is_pinned(buffer)):
        synchronize()
        return False
    # The card does its work in order, so a buffer may go one way and then back without a wait.
    _finish(lambda copy: copy.is_to_host != is_to_host and _overlap(copy.buffer, buffer))
    return thread.capture is None


def leave_in_flight(buffer, is_to_host):
    """Takes the host's side of a copy that has just been made."""
    with _LOCK, off():
        buffer = buffer.data
        _IN_FLIGHT.append(_Copy(buffer, buffer.clone(), is_to_host, now()))
        if is_to_host:  # For the readers that no check sees, such as numpy.
            buffer.fill_(math.nan if buffer.is_floating_point() else 1)


def check_arrived(tensor):
    if not (_IN_FLIGHT and is_pinned(tensor)):
        return
    if any(copy.is_to_host and _overlap(copy.buffer, tensor) for copy in list(_IN_FLIGHT)):
        raise RuntimeError("a pinned buffer was used before its copy from the card had finished")


def _finish(is_due):
    if not _IN_FLIGHT:
        return
    with _LOCK, off(), torch.inference_mode():
        due = [copy for copy in _IN_FLIGHT if is_due(copy)]
        _IN_FLIGHT[:] = [copy for copy in _IN_FLIGHT if not is_due(copy)]
        for copy in due:
            copy.finish()


def _overlap(a, b):
    if storage_of(a) is not storage_of(b):
        return False
    (a_start, a_end), (b_start, b_end) = _span(a), _span(b)
    return max(a_start, b_start) < min(a_end, b_end)


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    length = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + length


def _bytes(tensor):
    return tensor.new_empty(tensor.numel()).copy_(tensor.flatten()).view(torch.uint8)
