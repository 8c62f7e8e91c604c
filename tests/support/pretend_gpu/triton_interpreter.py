"""Triton's interpreter as the card's: it checks pointers, joins captures, and runs faster."""

from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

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
    _remove_overhead(interpreter)


def _remove_overhead(interpreter):
    # The arguments are on the host already.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None

    # It works out for every integer operation whether it overflows, and then ignores the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches all of `triton.language` at each launch and each call of a helper, and undoes
    # that for the compiler's sake. This process never compiles.
    patch_language, patched = interpreter._patch_lang, set()
    nothing_to_undo = SimpleNamespace(restore=lambda: None)

    def patch_language_once(function):
        if function.__module__ not in patched:
            patch_language(function)
            patched.add(function.__module__)
        return nothing_to_undo

    interpreter._patch_lang = patch_language_once
