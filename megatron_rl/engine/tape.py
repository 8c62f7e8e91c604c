"""What a CUDA graph is to a GPU, for a CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_rl.ops.recording import recorded_calls

_ALLOCATIONS = ("aten::empty", "aten::empty_like", "aten::new_empty")
_COPIES = ("aten::reshape", "aten::contiguous")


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

    def replay(self) -> None:
        for call in self._calls:
            call()

    def reset(self) -> None:
        self._calls.clear()
        self._buffers.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **(kwargs or {}))
        result, schema = call(), op._schema
        self._buffers.append(result)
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
        elif schema.is_mutable:
            self._calls.append(call)
        elif schema.name in _ALLOCATIONS or _is_view(outputs[0], args):
            pass
        elif schema.name in _COPIES:
            self._calls.append(partial(result.view(args[0].shape).copy_, args[0]))
        else:
            self._calls.append(partial(_refill, call, outputs))
        return result


def _is_view(output: Tensor, args: Any) -> bool:
    """By what happened: `reshape` and `to` copy only if they must."""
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
