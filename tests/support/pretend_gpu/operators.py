"""Sees every torch operator: applies CUDA's rules, runs it on the CPU, and labels its results."""

import threading
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.pretend_gpu import determinism, nccl, numerics, transfers
from tests.support.pretend_gpu.counts import count_launch
from tests.support.pretend_gpu.state import (
    CPU,
    UNKNOWN,
    device_of,
    is_card,
    label,
    pin,
    storage_of,
    tensors_in,
    thread,
)

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# The host needs their result, or its size.
_READ_BACK = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_READ_BACK |= {"_unique", "_unique2", "unique_consecutive", "unique_dim"}
_INDEXING = {"index", "index_put", "_index_put_impl"}
_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_KERNEL = {"_unsafe_view", "set", "resize", "_has_compatible_shallow_copy_type", "is_same_size"}


@dataclass(frozen=True)
class _Operator:
    name: str  # Without the underscore of an in-place form.
    launch: str | None  # Its name in the counts, or None if it runs no kernel.
    is_composite: bool
    touches_no_data: bool
    mutates: bool
    run_on_card: object


@cache
def _describe(op):
    full_name = op._schema.name.partition("::")[2]
    name = full_name.removesuffix("_")
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_dispatched = torch._C._dispatch_has_kernel(op.name())
    touches_no_data = op.is_view or torch.Tag.inplace_view in op.tags or name in _NO_KERNEL
    is_launch = not (touches_no_data or name in _ALLOCATING or name == "_local_scalar_dense")
    return _Operator(
        name=name,
        launch=f"{op.namespace}.{full_name}" if is_launch else None,
        is_composite=is_dispatched and has_kernel(_COMPOSITE) and not has_kernel("CPU"),
        touches_no_data=touches_no_data,
        mutates=op._schema.is_mutable,
        run_on_card=numerics.as_on_card(op, name),
    )


class _Card(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and the guard against it slows every operator.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if thread.is_off:
            return op(*args, **kwargs)
        operator = _describe(op)
        if operator.is_composite:  # Inference mode hands over `item`, `matmul` and the like whole.
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        thread.is_off = True
        try:
            return _dispatch(op, operator, args, kwargs)
        finally:
            thread.is_off = False


def _dispatch(op, operator, args, kwargs):
    if operator.touches_no_data:
        return op(*args, **kwargs)
    if op.namespace == "c10d":
        return nccl.run_collective(op, args, kwargs)
    inputs = tensors_in((*args, *kwargs.values()))
    if operator.name in ("copy", "_to_copy", "_foreach_copy"):
        return _copy(op, operator, args, kwargs)
    device = _common_device(op, operator, args, kwargs, inputs)
    if thread.destination is not UNKNOWN:
        device = thread.destination
    if not is_card(device):
        if operator.launch or operator.name == "_local_scalar_dense":
            for tensor in inputs:
                transfers.check_arrived(tensor)
        return _labelled(op(*args, **kwargs), inputs, device)
    if _reads_back(op, operator.name, args, kwargs):
        transfers.synchronize()
    determinism.check(operator.name, args, kwargs)
    return _launch(operator, args, kwargs, inputs, device)


def _common_device(op, operator, args, kwargs, inputs):
    """Only scalars and indices may come from the host to an operator on the card."""
    devices = [device_of(tensor) for tensor in inputs]
    card = next(filter(is_card, devices), None)
    if card is None:
        is_known = any(d is CPU and t.dim() for t, d in zip(inputs, devices, strict=True))
        return CPU if is_known or (devices and UNKNOWN not in devices) else UNKNOWN
    for tensor, device in zip(inputs, devices, strict=True):
        if device is card or device is UNKNOWN:
            continue
        if device is CPU:
            is_written = operator.mutates and tensor is kwargs.get("out", args[0])
            is_index = operator.name in _INDEXING and any(tensor is index for index in args[1])
            if is_index or not (tensor.dim() or is_written):
                continue
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{card} and {device}! (in {op})"
        )
    return card


def _reads_back(op, name, args, kwargs):
    if name not in _INDEXING:
        is_unsized = op is torch.ops.aten.repeat_interleave.Tensor and "output_size" not in kwargs
        return is_unsized or name in _READ_BACK
    indices = tensors_in(args[1])
    has_mask = any(index.dtype == torch.bool for index in indices)
    has_host_value = name != "index" and device_of(args[2]) is CPU
    if any(device_of(index) is CPU for index in indices):
        return True
    if has_mask and has_host_value and len(indices) == 1:
        return False  # torch turns it into masked_fill.
    return has_mask or has_host_value  # A mask needs nonzero(), and a host value needs a copy.


def _launch(operator, args, kwargs, inputs, device):
    run, graph = operator.run_on_card, thread.capture
    if graph is None:
        if operator.launch:
            count_launch(operator.launch)
        return _labelled(run(*args, **kwargs), inputs, device)
    if operator.mutates:  # A capture changes nothing.
        graph.record(run, args, kwargs)
        target = kwargs.get("out", args[0])
        if isinstance(target, Tensor) and graph.owns(target):
            return run(*args, **kwargs)  # A later operator may take it for indices.
        return None if operator.name.startswith("_foreach") else target
    result = _labelled(run(*args, **kwargs), inputs, device)
    outputs = tensors_in([result])
    graph.allocated.update(storage_of(output) for output in outputs)
    if operator.launch:
        graph.record(_run_into, (outputs, run, *args), kwargs)
    else:
        for output in outputs:
            output.zero_()  # Zeros are valid indices, and garbage is not.
    return result


def _run_into(outputs, run, /, *args, **kwargs):
    for output, value in zip(outputs, tensors_in([run(*args, **kwargs)]), strict=True):
        output.copy_(value)


def _labelled(result, inputs, device):
    for output in (result,) if isinstance(result, Tensor) else tensors_in([result]):
        is_input = any(output is tensor for tensor in inputs)
        if not output.is_meta and (not is_input or device_of(output) is UNKNOWN):
            label(output, device)
    return result


def _copy(op, operator, args, kwargs):
    """These are the operators that may cross between devices."""
    non_blocking = kwargs.get("non_blocking", len(args) > 2 and args[2])
    if operator.name == "_foreach_copy":
        copy = torch.ops.aten.copy_.default
        for pair in zip(args[0], args[1], strict=True):
            _copy(copy, _describe(copy), (*pair, non_blocking), {})
        return None
    is_new = operator.name == "_to_copy"
    source = args[0] if is_new else args[1]
    origin = device_of(source) if isinstance(source, Tensor) else UNKNOWN
    target = thread.destination if is_new else device_of(args[0])
    target = origin if target is UNKNOWN else target
    inputs = tensors_in(args)
    if is_card(target) and origin is CPU:
        is_in_flight = transfers.before_copy(source, False, non_blocking)
        result = _launch(operator, args, kwargs, inputs, target)
        if is_in_flight:
            transfers.leave_in_flight(source, False)
    elif is_card(origin) and target is CPU:
        buffer = label(op(*args, **kwargs), CPU) if is_new else args[0]
        if is_new and non_blocking:
            pin(buffer)
        is_in_flight = transfers.before_copy(buffer, True, non_blocking)
        copy = _describe(torch.ops.aten.copy_.default)
        result = _launch(copy, (buffer, source), {}, [buffer], CPU)
        if is_in_flight:
            transfers.leave_in_flight(buffer, True)
    elif is_card(target):
        result = _launch(operator, args, kwargs, inputs, target)
    else:
        for tensor in inputs:
            transfers.check_arrived(tensor)
        result = _labelled(op(*args, **kwargs), inputs, target)
    return result


def install():
    start_thread = threading.Thread._bootstrap_inner

    def start_thread_with_card(self):  # A mode belongs to one thread.
        torch._C._push_on_torch_dispatch_stack(_Card())
        try:
            start_thread(self)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = start_thread_with_card
    _Card().__enter__()
