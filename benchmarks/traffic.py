"""Counts the bytes that a GPU's decode step moves, by running its kernels in Triton's interpreter.

Run it with MEGATRON_RL_KERNELS=triton and TRITON_INTERPRET=1. Every load and store counts, even
where a GPU would find it in its cache. torch's own ops count each operand once.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.long_batch import LongBatch
from benchmarks.random_models import SHAPES, random_generator
from megatron_rl.cli.quiet import silence_libraries
from megatron_rl.ops.native import recorded_calls
from megatron_rl.ops.selector import Implementation, best_implementation

_LOOKUPS = ("aten::embedding", "aten::index", "aten::gather")


class _CountTorch(TorchDispatchMode):
    def __init__(self, moved: Counter[str]) -> None:
        super().__init__()
        self._moved = moved

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs, outputs = (
            [t for t in tree_leaves(x) if torch.is_tensor(t)] for x in (args, result)
        )
        storages = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        is_view = any(tensor.untyped_storage().data_ptr() in storages for tensor in outputs)
        if op._schema.name == "aten::index_put_":  # It writes only the entries that it is given.
            self._moved["torch"] += sum(tensor.nbytes for tensor in [*inputs[1:], inputs[-1]])
        elif op._schema.is_mutable or not (is_view or "empty" in op._schema.name):
            read = outputs if op._schema.name in _LOOKUPS else inputs
            self._moved["torch"] += sum(tensor.nbytes for tensor in read + outputs)
        return result


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Yields the bytes moved so far, under "Triton" and "torch"."""
    from triton.runtime.interpreter import InterpreterBuilder

    moved: Counter[str] = Counter()

    def counted(name: str, mask_place: int) -> Any:
        method = getattr(InterpreterBuilder, name)

        def access(builder: Any, *args: Any, **kwargs: Any) -> Any:
            bits = args[0].get_element_ty().primitive_bitwidth
            moved["Triton"] += int(args[mask_place].data.sum()) * bits // 8
            return method(builder, *args, **kwargs)

        return patch.object(InterpreterBuilder, name, access)

    token = recorded_calls.set([])  # This hides the interpreter's own use of torch.
    try:
        with (
            counted("create_masked_load", 1),
            counted("create_masked_store", 2),
            _CountTorch(moved),
        ):
            yield moved
    finally:
        recorded_calls.reset(token)


def count_step(shape: str, batch: LongBatch, **changes: Any) -> tuple[Counter[str], int]:
    """Returns a step's bytes, and the fewest possible. One layer runs, and counts for all."""
    layers, marks = SHAPES[shape]["num_hidden_layers"], []
    flags = ("--bf16", "--no-decode-graphs")
    with (
        random_generator(shape, *flags, num_hidden_layers=1, **changes) as generator,
        batch.decoding(generator, steps=1) as engine,
        counting() as moved,
    ):
        (layer,) = generator.model.decoder.layers
        layer.register_forward_pre_hook(lambda *_: marks.append(moved.copy()))
        layer.register_forward_hook(lambda *_: marks.append(moved.copy()))
        while engine.has_work:
            engine.step()
        before, after = marks
        others = Counter({name: (layers - 1) * size for name, size in (after - before).items()})
        return moved + others, batch.least_bytes(generator, layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if best_implementation(torch.device("cpu"))[0] is not Implementation.TRITON:
        parser.error("set MEGATRON_RL_KERNELS=triton and TRITON_INTERPRET=1")
    silence_libraries()
    moved, least = count_step("Qwen3-8B", LongBatch())
    print(f"A decode step of Qwen3-8B in bf16, with {LongBatch()}\n")
    print("| Moved by Triton, GB | By torch, GB | Weights and distinct KV, GB | Ratio |")
    print("|---|---|---|---|")
    cells = [f"{size / 1e9:.2f}" for size in (moved["Triton"], moved["torch"], least)]
    print(f"| {' | '.join(cells)} | {moved.total() / least:.3f}x |")


if __name__ == "__main__":
    main()
