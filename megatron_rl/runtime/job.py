"""Joins the job's other ranks, and gives each its role.

Megatron assumes that the default process group holds one model's ranks and no others. So under
split placement each role has a default group of its own, and further groups bridge the two.
"""

import os
import resource
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron_rl.errors import InputError, OnEveryRank, RunError
from megatron_rl.runtime.failure import FailureWatch
from megatron_rl.runtime.loopback import loopback_if_one_node
from megatron_rl.runtime.ranks import HOST_TIMEOUT, Ranks, collective_timeout

T = TypeVar("T")

_MET: list[tuple[dist.Store, int, int]] = []


@dataclass(frozen=True)
class Job:
    """Under split placement, the last `rollout_ranks` ranks generate and the others train."""

    everyone: Ranks = field(default_factory=Ranks)  # Over gloo, as is `role`.
    role: Ranks = field(default_factory=Ranks)
    devices: Ranks = field(default_factory=Ranks)  # Everyone, over NCCL where there are GPUs.
    rollout_ranks: int = 0
    _connect: Callable[[], tuple[Ranks, Ranks]] = lambda: (Ranks(), Ranks())
    watch: FailureWatch | None = None  # A process that is alone has none.
    before_leaving: list[Callable[[], None]] = field(default_factory=list)  # While groups exist.

    @property
    def trains(self) -> bool:
        return self.everyone.rank < self.everyone.size - self.rollout_ranks

    @property
    def generates(self) -> bool:
        return not (self.rollout_ranks and self.trains)

    def apart(self) -> "Job":
        """Collective. Returns a copy with new gloo groups, for use by another thread."""
        everyone, role = self._connect()
        return replace(self, everyone=everyone, role=role)

    @property
    def first_generator(self) -> int:
        return self.everyone.size - (self.rollout_ranks or self.everyone.size)

    def start_on_generators(
        self, work: Callable[[], T], for_trainers: Callable[[T], T] = lambda result: result
    ) -> Callable[[], T]:
        """Only the generator's ranks do the work, and the call returned gives each its result.

        Ranks that only train get what `for_trainers` makes of the first generator's.
        """
        result: Any
        try:
            result = work() if self.generates else None
        except OnEveryRank as failure:
            result = failure

        def finish() -> T:
            own = result
            if self.rollout_ranks:
                is_sound = self.generates and not isinstance(result, OnEveryRank)
                told = for_trainers(result) if is_sound else result
                told = self.everyone.broadcast(told, self.first_generator)
                own = result if self.generates else told
            if isinstance(own, OnEveryRank):
                raise own
            return own

        return finish

    def on_generators(
        self, work: Callable[[], T], for_trainers: Callable[[T], T] = lambda result: result
    ) -> T:
        return self.start_on_generators(work, for_trainers)()


ALONE = Job()


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def problem_with_roles(rollout_ranks: int, ranks: int) -> str:
    if rollout_ranks < ranks:
        return ""
    return (
        f"--rollout-num-gpus {rollout_ranks} leaves none of the job's {ranks} ranks to train; "
        "launch more (torchrun --nproc-per-node)"
    )


@contextmanager
def joined(
    device: torch.device, timeout: timedelta, rollout_ranks: int = 0, *, raises: bool = False
) -> Iterator[Job]:
    """Joins the other ranks. An exception inside ends every rank, and each of them names it.

    With `raises`, a refusal or a failed check that all the ranks meet is raised on each instead.

    A rank that freezes or dies ends them within `timeout`. It also limits a collective of GPUs,
    so ranks meet on the host, where they wait without a limit, after any work of uneven length.
    """
    if problem := problem_with_roles(rollout_ranks, world_size()):
        raise InputError(problem)
    if dist.is_initialized():
        raise InputError(
            "a run sets up torch.distributed itself; call destroy_process_group() before it"
        )
    backend = "nccl" if device.type == "cuda" else "gloo"
    with loopback_if_one_node(), _connected(backend, timeout, rollout_ranks, raises=raises) as job:
        yield job


@contextmanager
def _connected(
    backend: str, timeout: timedelta, rollout_ranks: int, *, raises: bool
) -> Iterator[Job]:
    if world_size() == 1:
        dist.init_process_group(
            backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout
        )
        job = Job()
        try:
            yield job
        finally:
            _leave(job, backend)
        return

    _allow_open_files()
    store, rank, size = _rendezvous(timeout)
    store = _for_this_attempt(store, rank, size, timeout)
    watch = FailureWatch(store.clone(), rank, size, timeout)  # type: ignore[attr-defined]
    job = ALONE
    try:
        job = _form_groups(store, rank, size, rollout_ranks, backend, collective_timeout(timeout))
        if backend == "nccl":
            # NCCL would guess the device of a first barrier from the rank in its role.
            dist.barrier(device_ids=[torch.cuda.current_device()])
        yield replace(job, watch=watch)
        job.everyone.barrier()
    except Exception as error:
        if not (raises and isinstance(error, InputError | RunError) and watch.all_fail()):
            watch.fail(error)
        _leave(job, backend, watch)
        raise
    _leave(job, backend, watch)


def _leave(job: Job, backend: str, watch: FailureWatch | None = None) -> None:
    if watch:
        watch.stop()
    while job.before_leaving:
        job.before_leaving.pop()()
    if job.rollout_ranks and backend == "nccl" and job.devices.group:
        job.devices.group.shutdown()
    if dist.is_initialized():  # vLLM ends it with its own.
        dist.destroy_process_group()


def _rendezvous(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Later runs use the first one's store, or a rank could find the old one as it closes."""
    if not _MET:
        _MET.append(next(dist.rendezvous("env://", timeout=timeout)))
    _MET[0][0].set_timeout(timeout)
    return _MET[0]


def _allow_open_files() -> None:
    """Each gloo group has a socket for each peer, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a hard limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _for_this_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """torchrun's store outlives a restart, and must not hand this attempt the last one's keys.

    Its count of restarts differs from node to node, so rank 0 names the attempt. Each other rank
    draws a number that no earlier process had, and waits for the name under that.
    """
    if rank:
        ticket = store.add("megatron_rl/tickets", 1)
        own = dist.PrefixStore(store.get(f"megatron_rl/attempt/{ticket}").decode(), store)
        own.add("arrived", 1)
        return own
    name, answered = uuid.uuid4().hex, 0
    own, deadline = dist.PrefixStore(name, store), time.monotonic() + timeout.total_seconds()
    while (arrived := 1 + own.add("arrived", 0)) < size:
        if time.monotonic() > deadline:
            raise RunError(f"only {arrived} of {size} ranks started within {timeout}")
        drawn = store.add("megatron_rl/tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"megatron_rl/attempt/{ticket}", name)
        answered = drawn
        time.sleep(0.01)
    return own


def _form_groups(
    store: dist.Store, rank: int, size: int, rollout_ranks: int, backend: str, timeout: timedelta
) -> Job:
    trainers, bridges = size - rollout_ranks, count()
    first, members = (0, trainers) if rank < trainers else (trainers, rollout_ranks)
    dist.init_process_group(
        backend,
        store=dist.PrefixStore(f"role_{first}", store),
        rank=rank - first,
        world_size=members,
        timeout=timeout,
    )

    def bridge(kind: str, patience: timedelta) -> Ranks:
        own = dist.PrefixStore(f"bridge_{next(bridges)}", store)
        return Ranks(_unregistered_group(own, rank, size, kind, patience))

    def connect() -> tuple[Ranks, Ranks]:
        role = Ranks(dist.new_group(backend="gloo", timeout=HOST_TIMEOUT) if members > 1 else None)
        return bridge("gloo", HOST_TIMEOUT) if rollout_ranks else role, role

    devices = bridge(backend, timeout) if rollout_ranks else Ranks(dist.group.WORLD)
    return Job(*connect(), devices, rollout_ranks, connect)


def _unregistered_group(
    store: dist.Store, rank: int, size: int, backend: str, timeout: timedelta
) -> dist.ProcessGroup:
    """Builds a group across both roles, since `new_group` only makes subsets of the default one."""
    kinds, group = dist.ProcessGroup.BackendType, dist.ProcessGroup(store, rank, size)
    transport: Any
    if backend == "gloo":
        kind, device = kinds.GLOO, "cpu"
        transport = dist.ProcessGroupGloo(store, rank, size, timeout)
    else:
        kind, device = kinds.NCCL, "cuda"
        transport = dist.ProcessGroupNCCL(store, rank, size, timeout)  # type: ignore[arg-type]
    group._set_default_backend(kind)
    group._register_backend(torch.device(device), kind, transport)
    return group
