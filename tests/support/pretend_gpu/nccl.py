"""NCCL's process groups: gloo groups that take only tensors on the card."""

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.support.pretend_gpu import graphs, transfers
from tests.support.pretend_gpu.counts import count_launch
from tests.support.pretend_gpu.state import CPU, device_of, is_card, off, tensors_in, thread

_NCCL_GROUPS = set()
_Kind = dist.ProcessGroup.BackendType


def is_nccl(group=None):
    return (group or dist.group.WORLD) in _NCCL_GROUPS


def run_collective(op, args, kwargs):
    name = op._schema.name.partition("::")[2]
    position = [argument.name for argument in op._schema.arguments].index("process_group")
    group, tensors = dist.ProcessGroup.unbox(args[position]), tensors_in(args)
    devices = {device_of(tensor) for tensor in tensors}
    if not is_nccl(group):
        if any(map(is_card, devices)):
            if name in ("send", "recv_", "recv_any_source_"):
                raise RuntimeError("gloo cannot send or receive a CUDA tensor")
            transfers.synchronize()  # gloo passes it through the host.
        for tensor in tensors:
            transfers.check_arrived(tensor)
        return op(*args, **kwargs)
    if name == "barrier":  # Its tensor is made in C++, and only names a device.
        transfers.synchronize()
    elif CPU in devices:
        raise RuntimeError("No backend type associated with device type cpu")
    if thread.capture is None:
        count_launch(f"nccl.{name}")
        return op(*args, **kwargs)
    thread.capture.groups.add(group)
    thread.capture.record(_run_and_wait, (op, *args), kwargs)
    return _finished_work() if len(op._schema.returns) == 1 else (args[0], _finished_work())


def _run_and_wait(op, /, *args, **kwargs):
    result = op(*args, **kwargs)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def _finished_work():
    future = torch.futures.Future()
    future.set_result(None)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


class _ProcessGroupNCCL:
    """For `ProcessGroup._register_backend`, which is how a group is put together by hand."""

    def __init__(self, store, rank, size, timeout):
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)


def _barrier(group=None, async_op=False, device_ids=None, timeout=None):
    """torch's own would make a tensor on the real accelerator."""
    options = dist.BarrierOptions()
    options.device = CPU
    if timeout is not None:
        options.timeout = timeout
    work = (group or dist.group.WORLD).barrier(opts=options)
    if async_op:
        return work
    work.wait()
    return None


def _patch_functions():
    real_init, real_new_group, real_backend = (
        c10d.init_process_group,
        c10d.new_group,
        c10d.get_backend,
    )

    def init_process_group(backend=None, *args, device_id=None, **options):
        real_init("gloo", *args, **options)
        if backend == "nccl":
            _NCCL_GROUPS.add(dist.group.WORLD)

    def new_group(ranks=None, timeout=None, backend=None, pg_options=None, **options):
        group = real_new_group(ranks, timeout, "gloo", **options | {"device_id": None})
        is_member = isinstance(group, dist.ProcessGroup)
        if is_member and (backend == "nccl" or (backend is None and is_nccl())):
            _NCCL_GROUPS.add(group)
        return group

    for module in (dist, c10d):
        module.init_process_group, module.new_group = init_process_group, new_group
        module.barrier = _barrier
    dist.get_backend = lambda group=None: "nccl" if is_nccl(group) else real_backend(group)
    c10d._get_object_coll_device = lambda group=None: "cuda" if is_nccl(group) else "cpu"


def _patch_classes():
    real_register, real_shutdown = dist.ProcessGroup._register_backend, dist.ProcessGroup.shutdown

    def register_backend(group, device, kind, backend=None):
        if not isinstance(backend, _ProcessGroupNCCL):
            real_register(group, device, kind, backend)
            return
        group._set_default_backend(_Kind.GLOO)
        for each in (CPU, device):
            real_register(group, each, _Kind.GLOO, backend.gloo)
        _NCCL_GROUPS.add(group)

    def shutdown(group):
        graphs.check_shutdown(group)
        _NCCL_GROUPS.discard(group)
        real_shutdown(group)

    dist.ProcessGroupNCCL = _ProcessGroupNCCL
    dist.ProcessGroup._register_backend, dist.ProcessGroup.shutdown = register_backend, shutdown
    real_wait = dist.Work.wait

    def wait(work, *args, **kwargs):
        with off():  # gloo finishes some collectives here, with copies of its own.
            return real_wait(work, *args, **kwargs)

    dist.Work.wait = wait


def install():
    _patch_functions()
    _patch_classes()
