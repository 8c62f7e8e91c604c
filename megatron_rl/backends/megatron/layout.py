"""Refuses a parallel layout that cannot work, with the values that would."""

import math
from collections.abc import Iterable

from megatron_rl.backends.megatron.architecture import Architecture
from megatron_rl.config import LayoutConfig
from megatron_rl.errors import InputError


def check_layout(model: Architecture, layout: LayoutConfig, world_size: int) -> None:
    tp, pp = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    split_by_tp = {
        "attention heads": model.heads,
        "KV heads": model.kv_heads,
        "MLP columns": model.ffn_size,
    }
    valid_tp, valid_pp = _divisors(math.gcd(*split_by_tp.values())), _divisors(model.layers)
    for what, count in split_by_tp.items():
        if count % tp:
            raise InputError(
                f"--tensor-model-parallel-size {tp} does not divide the model's {count} {what}; "
                f"use {_either(valid_tp)}"
            )
    if pp not in valid_pp:
        raise InputError(
            f"--pipeline-model-parallel-size {pp} does not divide the model's {model.layers} "
            f"layers; use {_either(valid_pp)}"
        )
    if world_size % (tp * pp):
        fitting = [f"{t} x {p}" for t in valid_tp for p in valid_pp if world_size % (t * p) == 0]
        raise InputError(
            f"TP {tp} x PP {pp} does not divide the world size of {world_size}; launch a multiple "
            f"of {tp * pp} ranks (torchrun --nproc-per-node), or use TP x PP of {_either(fitting)}"
        )
    chunk, stage_layers = layout.recompute_num_layers or 1, model.layers // pp
    valid_chunks = _divisors(stage_layers)
    if layout.recompute_method == "uniform" and chunk not in valid_chunks:
        raise InputError(
            f"--recompute-num-layers {chunk} does not divide a stage's {stage_layers} layers; "
            f"use {_either(valid_chunks)}"
        )


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _either(values: Iterable[object]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last
