"""Runs a function on fresh ranks.

They are forked from a server that has imported Megatron, so a launch takes a moment and not the
seconds that torchrun needs. Nothing but the start-up differs from torchrun's ranks.

With `device="cuda"`, they run on real GPUs if there are any, and otherwise on the pretend GPU.
If there are too few, all share the first.
`device="pretend"` takes that one even beside a real one, for tests that need its counts.
"""

import atexit
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import torch

from tests.support import pretend_gpu

_FORK = multiprocessing.get_context("forkserver")
_FORK.set_forkserver_preload(["tests.support.preload"])
# The pretend GPU must be there before Megatron is imported, so its ranks have their own server.
_PRETEND_PRELOAD = "tests.support.pretend_gpu.preload"
PRETEND_ENV = {}  # For ranks on the pretend GPU, above a launch's own `env`.
# A process that has asked CUDA itself for its devices cannot fork, so the server asks NVML.
_WITH_CARD = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
_WITHOUT_CARD = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
_CARD_BYTES = 4 * 2**30
_HELD_PORTS = deque(maxlen=32)


@dataclass
class Outcome:
    statuses: list
    outputs: list
    values: list
    seconds: float

    @property
    def output(self):
        return "".join(self.outputs)


@cache
def _server(preload, on_card):
    """A server keeps the environment that it started in, so those that see a card are apart."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*filter(None, [preload]), "tests.support.preload"])
    return server


@contextmanager
def started(world_size, function, *args, device="cpu", env=None, preload=None):
    """Yields the processes, and a function that waits for their outcome.

    `preload` names a module that their server imports first.
    """
    on_card = device not in ("cpu", "pretend") and pretend_gpu.has_card()
    pretends = device != "cpu" and not on_card
    shares_card = on_card and world_size > torch.cuda.device_count()
    shared = {
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "NVIDIA_TF32_OVERRIDE": "0",
        "TEST_TRANSFORMER_IMPL": "transformer_engine" if device == "cuda_te" else "local",
        **(env or {}),
        **(PRETEND_ENV if pretends else {}),
    }
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(rank)) for rank in range(world_size)]
        main = _card_rank_main if on_card else _pretend_rank_main if pretends else _cpu_rank_main
        main = _sharing_rank_main if shares_card else main
        processes = [
            _FORK.Process(target=main, args=(rank, folder, shared, function, args))
            for rank, folder in enumerate(folders)
        ]
        with ExitStack() as stack:
            stack.enter_context(patch.dict(os.environ, _WITH_CARD if on_card else _WITHOUT_CARD))
            first = _PRETEND_PRELOAD if pretends else preload
            if first or on_card:
                connect = _server(first, on_card).connect_to_new_process
                stack.enter_context(patch.object(forkserver, "connect_to_new_process", connect))
            for folder, process in zip(folders, processes, strict=True):
                folder.mkdir()
                process.start()
        try:
            yield processes, lambda timeout=240: _wait(processes, folders, timeout)
        finally:
            for process in processes:
                process.kill()


def launch(world_size, function, *args, **options):
    with started(world_size, function, *args, **options) as (_, wait):
        return wait()


def on_ranks(world_size, function, *args, **options):
    """Rank 0's return value, once every rank has succeeded."""
    outcome = launch(world_size, function, *args, **options)
    assert outcome.statuses == [0] * world_size, outcome.output
    return outcome.values[0]


def free_port():
    """It stays bound, or another test's connection could take it before its server starts."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # So that the server may bind too.
    holder.bind(("127.0.0.1", 0))
    _HELD_PORTS.append(holder)
    return holder.getsockname()[1]


def _wait(processes, folders, timeout):
    start = time.monotonic()
    for process in processes:
        process.join(max(0, start + timeout - time.monotonic()))
    values = [folder / "value" for folder in folders]
    return Outcome(
        statuses=[process.exitcode for process in processes],
        outputs=[(folder / "output").read_text() for folder in folders],
        values=[pickle.loads(path.read_bytes()) if path.exists() else None for path in values],
        seconds=time.monotonic() - start,
    )


def _rank_main(rank, folder, environment, function, args):
    os.environ.update({"RANK": str(rank), "LOCAL_RANK": str(rank)} | environment)
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    torch.set_num_threads(1)
    (folder / "value").write_bytes(pickle.dumps(function(*args)))


def _card_rank_main(*args):
    """Ranks and tests share a card, so none may take all that is free for its KV cache."""
    measure = torch.cuda.mem_get_info
    torch.cuda.mem_get_info = lambda *device: tuple(min(n, _CARD_BYTES) for n in measure(*device))
    _rank_main(*args)


def _sharing_rank_main(rank, folder, environment, *call):
    """NCCL refuses two ranks on one GPU, unless it takes each for a node of its own."""
    node = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_HOSTID": f"node-{rank}"}
    sockets = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    _card_rank_main(rank, folder, environment | node | sockets, *call)


def _cpu_rank_main(*args):
    _keep_to_own_cores()
    _rank_main(*args)


def _keep_to_own_cores():
    """With more ranks than cores, a collective would otherwise take a time slice or two.

    gloo's thread spins while the rank holds its lock, so it must not preempt the rank. And a rank
    must not queue behind another test, so each of xdist's workers has cores of its own.
    """
    if sys.platform != "linux":
        return
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    cores = sorted(os.sched_getaffinity(0))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    os.sched_setaffinity(0, cores[worker % len(cores) :: workers])


def _pretend_rank_main(*args):
    pretend_gpu.install()  # The server would hide an ImportError.
    try:
        _cpu_rank_main(*args)
    finally:
        atexit._run_exitfuncs()  # A forked process would leave without them.
        pretend_gpu.check_exit()
