"""Records a step once for each shape of its inputs, and replays it without its Python.

On a GPU the record is a CUDA graph. On a CPU it is a tape of the same kind: kernel calls on fixed
buffers. So the step must have static shapes and read nothing back, and CPU tests show that it does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_rl.engine.tape import Tape

Step = Callable[..., Tensor]
_CPU_GRAPHS = 4  # Each holds all of its step's activations, where CUDA's share one pool.
_CPU_ROWS = 64  # Above this, Python is a small part of a step.


@dataclass(frozen=True)
class _Graph:
    inputs: Sequence[Tensor]
    output: Tensor
    replay: Callable[[], None]


class Graphs:
    """All else that the step reads, such as weights and the cache, must stay where it is."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._seen: set[tuple[torch.Size, ...]] = set()
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self._pool: Any = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        shapes, is_cpu = tuple(tensor.shape for tensor in inputs), inputs[0].is_cpu
        if graph := self._graphs.get(shapes):
            for fixed, tensor in zip(graph.inputs, inputs, strict=True):
                fixed.copy_(tensor)
            graph.replay()
        elif shapes in self._seen and not (is_cpu and len(inputs[0]) > _CPU_ROWS):
            if is_cpu and len(self._graphs) == _CPU_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            record = self._record_tape if is_cpu else self._record_cuda
            graph = self._graphs[shapes] = record([tensor.clone() for tensor in inputs])
        else:  # The first run also warms up cuBLAS and NCCL, which a capture cannot.
            self._seen.add(shapes)
            return self._step(*inputs)
        return graph.output.clone()  # It may still be in flight at the next replay.

    def _record_tape(self, inputs: list[Tensor]) -> _Graph:
        tape = Tape()
        with tape.recording():
            output = self._step(*inputs)
        return _Graph(inputs, output, tape.replay)

    def _record_cuda(self, inputs: list[Tensor]) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog and a background save make CUDA calls on threads of their own.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            output = self._step(*inputs)
        self._pool = graph.pool()
        graph.replay()  # A capture runs nothing.
        return _Graph(inputs, output, graph.replay)
