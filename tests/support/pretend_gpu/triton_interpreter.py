"""Triton's interpreter as the card's: it refuses host pointers, and joins captures."""

from importlib.util import find_spec

from tests.support.pretend_gpu import triton_speed
from tests.support.pretend_gpu.counts import count_launch
from tests.support.pretend_gpu.state import CPU, device_of, is_pinned, off, tensors_in, thread


def install():
    if find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    interpret = interpreter.GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        for tensor in tensors_in((*args, *kwargs.values())):
            if device_of(tensor) is CPU and tensor.data_ptr() and not is_pinned(tensor):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        if thread.capture is not None:
            thread.capture.record(interpret, (executor, *args), kwargs)
            return
        count_launch(f"triton.{executor.fn.__name__}")
        with off():
            interpret(executor, *args, **kwargs)

    interpreter.GridExecutor.__call__ = launch
    triton_speed.install(interpreter)
