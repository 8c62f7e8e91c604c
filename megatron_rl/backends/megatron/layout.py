"""Refuses a parallel layout that cannot work, with the values that would."""

import math
from collections.abc import Iterable

from megatron_rl.backends.megatron.architecture import Architecture
from megatron_rl.config import Config, LayoutConfig
from megatron_rl.errors import InputError


def check_placement(model: Architecture, config: Config, world_size: int) -> None:
    apart = config.placement.rollout_num_gpus or 0
    if apart >= world_size:
        raise InputError(
            f"--rollout-num-gpus {apart} leaves none of the job's {world_size} ranks to train; "
            "launch more (torchrun --nproc-per-node)"
        )
    whole, launch = f"the world size of {world_size}", "launch"
    if apart:
        trainers = world_size - apart
        _check_layout(
            model, config.layout, "--", trainers, f"the {trainers} training ranks", launch
        )
        whole, launch = f"--rollout-num-gpus {apart}", "give it"
    else:
        _check_layout(model, config.layout, "--", world_size, whole, launch)
    generator = config.generator_layout
    _check_layout(model, generator, "--rl-inference-", apart or world_size, whole, launch)


def _check_layout(
    model: Architecture, layout: LayoutConfig, flag: str, ranks: int, pool: str, mend: str
) -> None:
    """`flag` starts the flags' names, `pool` names the ranks, and `mend` says how to get more."""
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
                f"{flag}tensor-model-parallel-size {tp} does not divide the model's {count} {what}; "
                f"use {_either(valid_tp)}"
            )
    if pp not in valid_pp:
        raise InputError(
            f"{flag}pipeline-model-parallel-size {pp} does not divide the model's {model.layers} "
            f"layers; use {_either(valid_pp)}"
        )
    if ranks % (tp * pp):
        fitting = [f"{t} x {p}" for t in valid_tp for p in valid_pp if ranks % (t * p) == 0]
        raise InputError(
            f"TP {tp} x PP {pp} does not divide {pool}; {mend} a multiple of {tp * pp} ranks, or "
            f"set {flag}tensor-model-parallel-size x {flag}pipeline-model-parallel-size to "
            f"{_either(fitting)}"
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
