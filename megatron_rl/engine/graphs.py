"""Records a step once for each shape of its inputs, and replays it without its Python.

On a GPU the record is a CUDA graph. On a CPU it is a tape of the same kind: kernel calls on fixed
buffers. So the step must have static shapes and read nothing back, and CPU tests show that it does.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_rl.engine.tape import Tape

Step = Callable[..., tuple[Tensor, ...]]
# Above this, Python is a small part of a step. A tape also holds all of its step's activations,
# where CUDA's graphs share one pool.
MOST_TAPED_ROWS = 64


@dataclass(frozen=True)
class _Graph:
    inputs: Sequence[Tensor]
    outputs: tuple[Tensor, ...]
    replay: Callable[[], None]


class Graphs:
    """All else that the step reads, such as weights and page tables, must stay where it is."""

    def __init__(self) -> None:
        self.captures = 0
        self._graphs: dict[tuple[Hashable, ...], _Graph] = {}
        self._pool: Any = None

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self._graphs, self._pool = {}, None

    def forget(self, is_stale: Callable[[Any], bool]) -> None:
        """Drops the graphs of the variants that `is_stale` picks."""
        self._graphs = {key: graph for key, graph in self._graphs.items() if not is_stale(key[0])}
        self._pool = self._pool if self._graphs else None

    def run(self, step: Step, variant: Hashable, *inputs: Tensor) -> tuple[Tensor, ...]:
        """`variant` tells apart the steps that differ in more than their inputs' shapes."""
        key = (variant, *(tensor.shape for tensor in inputs))
        if graph := self._graphs.get(key):
            for fixed, tensor in zip(graph.inputs, inputs, strict=True):
                fixed.copy_(tensor)
            graph.replay()
            results = graph.outputs
        elif inputs[0].is_cpu and len(inputs[0]) > MOST_TAPED_ROWS:
            return step(*inputs)
        else:
            record = self._record_tape if inputs[0].is_cpu else self._record_cuda
            self._graphs[key], results = record(step, [tensor.clone() for tensor in inputs])
            self.captures += 1
        return tuple(result.clone() for result in results)  # They outlive the next replay.

    def _record_tape(self, step: Step, inputs: list[Tensor]) -> tuple[_Graph, tuple[Tensor, ...]]:
        tape = Tape()
        with tape.recording():
            outputs = step(*inputs)
        return _Graph(inputs, outputs, tape.replay), outputs

    def _record_cuda(self, step: Step, inputs: list[Tensor]) -> tuple[_Graph, tuple[Tensor, ...]]:
        # A capture runs nothing. This run also compiles kernels and warms up cuBLAS and NCCL.
        results = step(*inputs)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog and a background save make CUDA calls on threads of their own.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            outputs = step(*inputs)
        self._pool = graph.pool()
        return _Graph(inputs, outputs, graph.replay), results
