"""What the fullest rank will hold, worked out before anything is loaded."""

import math
from dataclasses import dataclass

import torch

from megatron_rl.backends.megatron.parameters import OUTPUT, parameter_specs
from megatron_rl.config import Config, LayoutConfig
from megatron_rl.config.megatron_flags import offloaded_fraction
from megatron_rl.models.adapters.adapter import Adapter
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.device import CPU_CACHE_BYTES


@dataclass(frozen=True)
class Beside:
    """What a run holds beside its model."""

    adapter: Adapter | None = None
    teacher: Architecture | None = None
    reference: Architecture | None = None  # Only one that is not the initial model.


_NOTHING = Beside()


def describe_memory(
    model: Architecture, config: Config, ranks: int, device: torch.device, beside: Beside = _NOTHING
) -> str:
    held = _describe_held(model, config, ranks, device, beside)
    on_host = offloaded_bytes(model, config, ranks, beside)
    if not on_host:
        return held
    return f"{held}; the offloaded optimizer takes {_gigabytes(on_host)} of host memory a rank"


def _describe_held(
    model: Architecture, config: Config, ranks: int, device: torch.device, beside: Beside
) -> str:
    apart = config.placement.rollout_num_gpus
    training, generation = expected_bytes(model, config, ranks, beside)
    given = config.sampling.inference_dynamic_batching_buffer_size_gb
    cache = "most of what is free"
    if given or device.type == "cpu":
        cache = _gigabytes(given * 2**30 if given else CPU_CACHE_BYTES)
    cache = f"a KV cache of up to {cache} while it generates"
    if not config.needs_generator:
        return f"a rank holds {_itemised(training)}, and activations"
    if apart:
        return (
            f"a training rank holds {_itemised(training)}, and activations; "
            f"a generating rank {_gigabytes(generation)}, and {cache}"
        )
    held = _itemised(training | {"generator": generation})
    return f"a rank holds {held}; also activations while it trains, or {cache}"


def expected_bytes(
    model: Architecture, config: Config, ranks: int, beside: Beside = _NOTHING
) -> tuple[dict[str, float], float]:
    """Returns the trainer's bytes by kind, and the generator's own."""
    layout, placement, width = config.layout, config.placement, 2 if config.model.bf16 else 4
    count = sum(_parameters_on_a_rank(model, config, layout))
    trained = sum(_parameters_trained(model, config, beside))
    adapter = trained * width if beside.adapter else 0
    held: dict[str, float] = {"weights": count * width, **({"adapter": adapter} if adapter else {})}
    if not config.replay.debug_rollout_only:
        states = len(config.optimizer.moments) + config.model.bf16
        held["gradients"] = trained * (2 if "grad_reduce_in_bf16" in config.megatron else 4)
        kept = 1 - offloaded_fraction(config.megatron)
        held["optimizer"] = _parameters_updated(model, config, ranks, beside) * kept * 4 * states
        held["KL reference"] = count * width * bool(config.loss.grpo_kl_beta and not adapter)
        for name, other in (("KL reference", beside.reference), ("teacher", beside.teacher)):
            if other:
                held[name] = (
                    sum(_parameters_on_a_rank(other, config, layout.for_other_model())) * width
                )
        if config.loss.offload_frozen_models:  # Each comes to the device only while it scores.
            held["one frozen model at a time"] = max(
                held.pop("KL reference"), held.pop("teacher", 0)
            )
    generator = config.generator_layout
    is_alike = generator.stages(model.layers) == layout.stages(model.layers) and all(
        generator.sizes[name] == layout.sizes[name] for name in ("TP", "EP")
    )
    is_copy = (
        placement.rollout_num_gpus or not is_alike or (placement.is_off_policy and not adapter)
    )
    own = sum(_parameters_on_a_rank(model, config, generator)) * width if is_copy else 0
    return held, own + 2 * adapter  # The pairs, and their factors for this rank's rows.


def offloaded_bytes(
    model: Architecture, config: Config, ranks: int, beside: Beside = _NOTHING
) -> float:
    """Returns what a rank keeps in host memory: masters, moments and a copy of the gradients."""
    share = 0 if config.replay.debug_rollout_only else offloaded_fraction(config.megatron)
    copies = len(config.optimizer.moments) + 2
    return _parameters_updated(model, config, ranks, beside) * share * 4 * copies


def _parameters_trained(model: Architecture, config: Config, beside: Beside) -> tuple[float, float]:
    """Counts the fullest rank's outside the experts, and in them. TP does not split an adapter."""
    if (adapter := beside.adapter) is None:
        return _parameters_on_a_rank(model, config, config.layout)
    share = max(sum(map(len, runs)) for runs in config.layout.stages(model.layers)) / model.layers
    dense, sparse = (adapter.count_parameters(of_experts=kind) * share for kind in (False, True))
    return dense, sparse / config.layout.expert_model_parallel_size


def _parameters_updated(model: Architecture, config: Config, ranks: int, beside: Beside) -> float:
    """Counts the parameters whose optimizer state the fullest rank holds."""
    dense, sparse = _parameters_trained(model, config, beside)
    if not config.layout.use_distributed_optimizer:
        return dense + sparse
    tp, pp, _, ep = config.layout.sizes.values()
    in_a_stage = (ranks - (config.placement.rollout_num_gpus or 0)) // pp
    return (dense * tp + sparse * ep) / in_a_stage


def _parameters_on_a_rank(
    model: Architecture, config: Config, layout: LayoutConfig
) -> tuple[int, int]:
    """Counts the fullest rank's parameters outside the experts, and in them."""
    tp, pp, _, ep = layout.sizes.values()
    padded = model.padded_vocab_size(config.model.make_vocab_size_divisible_by * tp)
    stages = layout.stages(model.layers)
    owners = {layer: rank for rank, runs in enumerate(stages) for run in runs for layer in run}
    counts = [[0, 0] for _ in stages]
    for name, spec in parameter_specs(model).items():
        stage = 0 if name.startswith("embedding") else pp - 1
        if name.startswith("decoder.layers."):
            stage = owners[int(name.split(".")[2])]
        if not (name == OUTPUT and model.tied and pp == 1):
            counts[stage][spec.is_expert] += math.prod(spec.shard_shape(tp, padded))
    return max(((dense, sparse // ep) for dense, sparse in counts), key=sum)


def _itemised(held: dict[str, float]) -> str:
    parts = ", ".join(f"{name} {size / 2**30:.3g}" for name, size in held.items() if size)
    return f"{_gigabytes(sum(held.values()))} ({parts})"


def _gigabytes(size: float) -> str:
    return f"{size / 2**30:.3g} GB"
