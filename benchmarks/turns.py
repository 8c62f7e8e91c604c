"""Contenders in processes of their own, which take turns so that a slow spell falls on all."""

import multiprocessing
import os
import resource
import socket
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection

import torch

from benchmarks.workload import Timing, Workload
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.runtime.device import keep_freed_memory


class Contender:
    """Starting one runs its first step, which is not measured."""

    def __init__(
        self, run: Callable[..., None], work: Workload, ranks: int = 1, threads: int | None = None
    ) -> None:
        context = multiprocessing.get_context("spawn")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
        self._pipes, self._processes = [], []
        for rank in range(ranks):
            place = job | {"WORLD_SIZE": ranks, "RANK": rank, "LOCAL_RANK": rank}
            ours, theirs = context.Pipe()
            arguments = (run, work, theirs, place if ranks > 1 else {}, threads)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        self.timings: list[Timing] = []
        self._receive()

    def step(self) -> Timing:
        for pipe in self._pipes:
            pipe.send(None)
        return self._receive()

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()

    def measured(self, name: str) -> list[float]:
        return [getattr(timing, name) for timing in self.timings]

    def _receive(self) -> Timing:
        timing, self.peak_gb = [pipe.recv() for pipe in self._pipes][0]  # noqa: RUF015
        return timing


def take_turns(contenders: Iterable[Contender], steps: int) -> None:
    contenders = list(contenders)
    for _ in range(steps):
        for contender in contenders:
            contender.timings.append(contender.step())
    for contender in contenders:
        contender.stop()


def _serve(
    run: Callable[..., None], work: Workload, pipe: Connection, place: dict, threads: int | None
) -> None:
    def report(timing: Timing) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        # A run starts the GPU's peak anew at every step, and so reports its own.
        on_gpu = max(torch.cuda.max_memory_allocated(), timing.peak_bytes)
        peak = on_gpu if torch.cuda.is_available() else peak
        pipe.send((timing, peak / 1e9))
        pipe.recv()

    os.environ.update({name: str(value) for name, value in place.items()})
    silence_libraries()
    keep_freed_memory()
    torch.set_num_threads(threads or torch.get_num_threads())
    run(work, report)
