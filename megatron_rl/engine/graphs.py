"""Records a step once for each shape of its inputs, and replays it without its Python.

On a GPU the record is a CUDA graph. On a CPU it is a tape of the same kind: kernel calls on fixed
buffers. So the step must have static shapes and read nothing back, and CPU tests show that it does.
"""

import atexit
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_rl.ops.cpu.tape import add_in_place, copy_to_contiguous
from megatron_rl.ops.native import recorded_calls, with_kernels_joined

StepFunction = Callable[..., tuple[Tensor, ...]]
# Above this, Python is a small part of a step. A tape also holds all of its step's activations,
# where CUDA's graphs share one pool.
MOST_TAPED_ROWS = 64

_ALLOCATIONS = ("aten::empty", "aten::empty_like", "aten::new_empty")
_COPIES = ("aten::reshape", "aten::contiguous")


@dataclass(frozen=True)
class _Graph:
    inputs: Sequence[Tensor]
    outputs: tuple[Tensor, ...]
    record: Any  # A tape or a CUDA graph.


class Graphs:
    """The recorded steps. Whatever they read but their inputs, such as weights, must not move."""

    def __init__(self) -> None:
        self.captures = 0
        self._graphs: dict[tuple[Hashable, ...], _Graph] = {}
        self._pool: Any = None

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self.forget(lambda variant: True)

    def forget(self, is_stale: Callable[[Any], bool]) -> None:
        """Drops the graphs of the variants that `is_stale` picks."""
        for key in [key for key in self._graphs if is_stale(key[0])]:
            self._graphs.pop(key).record.reset()  # A traceback may keep the object alive.
        self._pool = self._pool if self._graphs else None

    def run(self, step: StepFunction, variant: Hashable, *inputs: Tensor) -> tuple[Tensor, ...]:
        """`variant` tells apart the steps that differ in more than their inputs' shapes."""
        key = (variant, *(tensor.shape for tensor in inputs))
        if graph := self._graphs.get(key):
            for fixed, tensor in zip(graph.inputs, inputs, strict=True):
                fixed.copy_(tensor)
            graph.record.replay()
            results = graph.outputs
        elif inputs[0].is_cpu and len(inputs[0]) > MOST_TAPED_ROWS:
            return step(*inputs)
        else:
            record = self._record_tape if inputs[0].is_cpu else self._record_cuda
            self._graphs[key], results = record(step, [tensor.clone() for tensor in inputs])
            self.captures += 1
        return tuple(result.clone() for result in results)  # They outlive the next replay.

    def _record_tape(
        self, step: StepFunction, inputs: list[Tensor]
    ) -> tuple[_Graph, tuple[Tensor, ...]]:
        tape = Tape()
        with tape.recording():
            outputs = step(*inputs)
        return _Graph(inputs, outputs, tape), outputs

    def _record_cuda(
        self, step: StepFunction, inputs: list[Tensor]
    ) -> tuple[_Graph, tuple[Tensor, ...]]:
        # A capture runs nothing. This run also compiles kernels and warms up cuBLAS and NCCL.
        results = step(*inputs)
        graph = torch.cuda.CUDAGraph()
        _free_before_nccl_ends().add(self)
        # NCCL's watchdog and a background save make CUDA calls on threads of their own.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            outputs = step(*inputs)
        self._pool = graph.pool()
        return _Graph(inputs, outputs, graph), results


@cache
def _free_before_nccl_ends() -> WeakSet[Graphs]:
    """Returns the owners whose graphs are freed before a process group or the program ends.

    NCCL waits for ever to close a communicator that a live graph uses (pytorch issue 115388). A
    program may end its groups itself, and torch has no hook for that.
    """
    owners, shut_down = WeakSet[Graphs](), dist.ProcessGroup.shutdown

    def free() -> None:
        for graphs in owners:
            graphs.clear()

    def free_and_shut_down(group: dist.ProcessGroup) -> None:
        free()
        shut_down(group)

    dist.ProcessGroup.shutdown = free_and_shut_down  # type: ignore[method-assign,assignment]
    atexit.register(free)
    return owners


class Tape(TorchDispatchMode):
    """Keeps each call that computes something. Views and allocations need no repeating."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Callable[[], Any]] = []
        self._buffers: list[Any] = []  # Our kernels know them by address alone.

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = recorded_calls.set(self._calls)
        try:
            with self:
                yield
        finally:
            recorded_calls.reset(token)
        self._calls = list(with_kernels_joined(self._calls))

    def replay(self) -> None:
        for call in self._calls:
            call()

    def reset(self) -> None:
        self._calls.clear()
        self._buffers.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **(kwargs or {}))
        result, schema = call(), op._schema
        self._buffers.append((args, result))
        outputs = result if isinstance(result, tuple | list) else [result]
        if schema.name.startswith("c10d::"):
            self._calls.append(partial(_communicate, call))
        elif schema.name == "aten::_has_compatible_shallow_copy_type":
            pass  # On a CPU, Megatron's router sets its weight's `data` to what it already is.
        elif schema.name == "aten::promote_types":
            pass  # It reads no tensor.
        elif not all(isinstance(output, Tensor) for output in outputs):
            raise RuntimeError(f"{schema.name} reads a tensor back, so it cannot be replayed")
        elif schema.name == "aten::dropout_" and not args[2]:
            pass  # Not training.
        elif op is torch.ops.aten.add_.Tensor and not kwargs:
            self._calls.append(add_in_place(*args) or call)
        elif schema.is_mutable:
            self._calls.append(call)
        elif schema.name in _ALLOCATIONS or _is_view(outputs[0], args):
            pass
        elif schema.name in _COPIES:
            target = result.view(args[0].shape)
            self._calls.append(
                copy_to_contiguous(target, args[0]) or partial(target.copy_, args[0])
            )
        else:
            self._calls.append(partial(_refill, call, outputs))
        return result


def _is_view(output: Tensor, args: Any) -> bool:
    """Judges by the result, since `reshape` and `to` copy only if they must."""
    storages = [
        t.untyped_storage().data_ptr() for t in (output, *args[:1]) if isinstance(t, Tensor)
    ]
    return len(storages) == 2 and storages[0] == storages[1]


def _refill(call: Callable[[], Any], outputs: Sequence[Tensor]) -> None:
    result = call()
    for output, fresh in zip(
        outputs, [result] if isinstance(result, Tensor) else result, strict=True
    ):
        output.copy_(fresh)


def _communicate(call: Callable[[], Any]) -> None:
    result = call()
    (result[-1] if isinstance(result, tuple) else result).wait()
