"""Refuses a parallel layout that cannot work, with the values that would."""

import math
from collections.abc import Iterable, Iterator
from itertools import product

from megatron_rl.config import LayoutConfig, PlacementConfig
from megatron_rl.errors import InputError
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.layer_specs import MLP, Attention, GatedDelta, LatentAttention
from megatron_rl.runtime.job import problem_with_roles
from megatron_rl.util.problems import refuse

_GENERATOR = "--rl-inference-"


def check_placement(
    model: Architecture, layout: LayoutConfig, placement: PlacementConfig, world_size: int
) -> None:
    refuse(placement_problems(model, layout, placement, world_size))


def placement_problems(
    model: Architecture, layout: LayoutConfig, placement: PlacementConfig, world_size: int
) -> Iterator[str]:
    apart, generator = placement.rollout_num_gpus or 0, placement.generator_layout(layout)
    yield from (own := list(_model_problems(model, layout, "--")))
    for problem in _model_problems(model, generator, _GENERATOR):
        if problem.replace(_GENERATOR, "--") not in own:  # It is mended with the trainer's.
            yield problem
    if problem := problem_with_roles(apart, world_size):
        yield problem
        return
    trainers, whole = world_size - apart, f"the world size of {world_size}"
    pool = f"the {trainers} training ranks" if apart else whole
    yield from (own := list(_rank_problems(model, layout, "--", trainers, pool, "launch")))
    pool, mend = (f"--rollout-num-gpus {apart}", "give it") if apart else (whole, "launch")
    if apart or not (own and _splits(generator) == _splits(layout)):
        yield from _rank_problems(model, generator, _GENERATOR, apart or world_size, pool, mend)


def _splits(layout: LayoutConfig) -> list[int]:
    return [layout.sizes[name] for name in ("TP", "PP", "EP")]


def check_frozen_model(model: Architecture, layout: LayoutConfig) -> None:
    """A teacher or a reference is split over the trainer's own groups."""
    tp, pp, cp, ep = layout.sizes.values()
    is_recurrent = model.part(GatedDelta) is not None
    problems = {
        f"TP {tp} {_problem_with_tp(model, tp)}": _problem_with_tp(model, tp),
        f"PP {pp} is above its {model.layers} layers": pp > model.layers,
        f"CP {cp} cannot go with its gated delta layers": cp > 1 and is_recurrent,
        f"EP {ep} does not divide its experts": model.experts and model.experts.count % ep,
    }
    if pp <= model.layers and (
        deep := _problem_with_deep_features(model, layout.for_other_model())
    ):
        problems[deep] = True
    for problem in (text for text, is_there in problems.items() if is_there):
        raise InputError(f"it takes the trainer's layout, and {problem}")


def check_experts(model: Architecture, layout: LayoutConfig, *, replays_routes: bool) -> list[str]:
    """Refuses what only a model with experts can do, or cannot. Returns notes for start-up."""
    if not model.experts:
        if replays_routes:
            raise InputError("--use-rollout-routing-replay is for a model with experts")
        return []
    if "mlp" in (layout.recompute_modules or ()):
        raise InputError("--recompute-modules mlp is for dense models; use full recompute")
    if layout.tensor_model_parallel_size > 1 and not layout.sequence_parallel:
        return ["--sequence-parallel is turned on, as Megatron needs it for experts under TP"]
    return []


def _model_problems(model: Architecture, layout: LayoutConfig, flag: str) -> Iterator[str]:
    """Yields what no number of ranks would mend. `flag` starts the flags' names."""
    tp, _, cp, _ = layout.sizes.values()
    if problem := _problem_with_tp(model, tp):
        yield f"{flag}tensor-model-parallel-size {tp} {problem}; use {_either(_valid_tp(model))}"
    if cp > 1 and model.part(GatedDelta) is not None:
        yield (
            f"{flag}context-parallel-size {cp} cannot go with the model's gated delta layers, "
            "which take a sequence's tokens in order; use 1"
        )
    if problem := _problem_with_stages(model.layers, layout, flag):
        yield problem
    elif problem := _problem_with_deep_features(model, layout):
        yield f"{flag}pipeline-model-parallel-size: {problem}"


def _problem_with_deep_features(model: Architecture, layout: LayoutConfig) -> str:
    needed, first = (
        model.vision.deep_layers if model.vision else 0,
        layout.stages(model.layers)[0][0],
    )
    if len(first) >= needed:
        return ""
    return f"the first stage has {len(first)} layers, and needs the {needed} that images add to"


def _rank_problems(
    model: Architecture, layout: LayoutConfig, flag: str, ranks: int, pool: str, mend: str
) -> Iterator[str]:
    """`pool` names the ranks, and `mend` says how to get more."""
    tp, pp, cp, ep = layout.sizes.values()
    # Where TP or PP has to change anyway, it says nothing that they do not divide the ranks.
    if ranks % (tp * pp * cp) and not _problem_with_tp(model, tp) and pp <= model.layers:
        pairs = product(_valid_tp(model), range(1, model.layers + 1))
        fitting = [f"{t} x {p}" for t, p in pairs if ranks % (t * p * cp) == 0]
        flags = f"{flag}tensor-model-parallel-size x {flag}pipeline-model-parallel-size"
        yield (
            f"TP {tp} x PP {pp}{f' x CP {cp}' * (cp > 1)} does not divide {pool}; {mend} a "
            f"multiple of {tp * pp * cp} ranks, or "
            + (f"set {flags} to {_either(fitting)}" if fitting else "lower CP")
        )
    experts, in_a_stage = model.experts.count if model.experts else 1, max(ranks // pp, 1)
    if ep not in (valid_ep := _divisors(math.gcd(experts, in_a_stage))):
        why = f"must divide the model's {experts} experts and a stage's {in_a_stage} ranks"
        yield (
            f"{flag}expert-model-parallel-size {ep} "
            f"{why if model.experts else 'is for a model with experts'}; use {_either(valid_ep)}"
        )


def _valid_tp(model: Architecture) -> list[int]:
    sizes = range(1, math.gcd(*_split_by_tp(model).values()) + 1)
    return [size for size in sizes if not _problem_with_tp(model, size)]


def _split_by_tp(model: Architecture) -> dict[str, int]:
    counts = {}
    if attention := model.part(Attention) or model.part(LatentAttention):
        counts["attention heads"] = attention.heads
    if delta := model.part(GatedDelta):
        counts["key heads in a gated delta layer"] = delta.key_heads
    if mlp := model.part(MLP):
        counts["MLP columns"] = mlp.ffn_size
    if model.experts and model.experts.shared:
        counts["columns in a shared expert"] = model.experts.shared.ffn_size
    return counts


def _problem_with_tp(model: Architecture, tp: int) -> str:
    for what, count in _split_by_tp(model).items():
        if count % tp:
            return f"does not divide the model's {count} {what}"
    for attention in (own for own in model.attentions if own.kv_heads % tp):
        if tp % (kv_heads := attention.kv_heads):
            return f"neither divides the model's {kv_heads} KV heads nor is a multiple of them"
        if (rows := attention.kv_projections * kv_heads * attention.head_dim) % tp:
            return f"does not divide the model's {rows} rows of keys and values"
    return ""


def _problem_with_stages(layers: int, layout: LayoutConfig, flag: str) -> str:
    depth, virtual = (
        layout.pipeline_model_parallel_size,
        layout.num_layers_per_virtual_pipeline_stage,
    )
    if depth > layers:
        return f"{flag}pipeline-model-parallel-size {depth} is above the model's {layers} layers"
    valid = [] if layers % depth else _divisors(layers // depth)[:-1]
    if virtual and virtual not in valid:
        return (
            f"--num-layers-per-virtual-pipeline-stage {virtual} must cut the model's {layers} "
            f"layers into two or more chunks for each of {depth} ranks; "
            + (f"use {_either(valid)}" if valid else "no value does at this PP")
        )
    counts = [len(run) for runs in layout.stages(layers) for run in runs]
    if sum(counts) != layers or not all(counts):
        return (
            "--decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers must "
            f"leave each of the {depth} stages a layer, and {layers} in all"
        )
    chunk, valid = layout.recompute_num_layers or 1, _divisors(math.gcd(*counts))
    if layout.recompute_method == "uniform" and chunk not in valid:
        return (
            f"--recompute-num-layers {chunk} does not divide a stage's "
            f"{_either(sorted(set(counts)))} layers; use {_either(valid)}"
        )
    return ""


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _either(values: Iterable[object]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last
