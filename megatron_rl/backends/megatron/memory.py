"""What the fullest rank will hold, worked out before anything is loaded."""

import math

import torch

from megatron_rl.backends.megatron.parameters import OUTPUT, parameter_specs
from megatron_rl.config import Config, LayoutConfig
from megatron_rl.config.megatron_flags import offloaded_fraction
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.device import CPU_CACHE_BYTES


def describe_memory(model: Architecture, config: Config, ranks: int, device: torch.device) -> str:
    held, on_host = (
        _describe_held(model, config, ranks, device),
        offloaded_bytes(model, config, ranks),
    )
    if not on_host:
        return held
    return f"{held}; the offloaded optimizer takes {_gigabytes(on_host)} of host memory a rank"


def _describe_held(model: Architecture, config: Config, ranks: int, device: torch.device) -> str:
    apart = config.placement.rollout_num_gpus
    training, generation = expected_bytes(model, config, ranks)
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


def expected_bytes(model: Architecture, config: Config, ranks: int) -> tuple[dict[str, float], int]:
    """Returns the trainer's bytes by kind, and the generator's own."""
    layout, placement, width = config.layout, config.placement, 2 if config.model.bf16 else 4
    count = sum(_parameters_on_a_rank(model, config, layout))
    held: dict[str, float] = {"weights": count * width}
    if not config.replay.debug_rollout_only:
        states = len(config.optimizer.moments) + config.model.bf16
        held["gradients"] = count * (2 if "grad_reduce_in_bf16" in config.megatron else 4)
        kept = 1 - offloaded_fraction(config.megatron)
        held["optimizer"] = _parameters_updated(model, config, ranks) * kept * 4 * states
        held["KL reference"] = count * width * bool(config.loss.grpo_kl_beta)
    generator = config.generator_layout
    is_alike = generator.stages(model.layers) == layout.stages(model.layers) and all(
        generator.sizes[name] == layout.sizes[name] for name in ("TP", "EP")
    )
    is_copy = placement.rollout_num_gpus or placement.is_off_policy or not is_alike
    return held, sum(_parameters_on_a_rank(model, config, generator)) * width if is_copy else 0


def offloaded_bytes(model: Architecture, config: Config, ranks: int) -> float:
    """Returns what a rank keeps in host memory: masters, moments and a copy of the gradients."""
    share = 0 if config.replay.debug_rollout_only else offloaded_fraction(config.megatron)
    copies = len(config.optimizer.moments) + 2
    return _parameters_updated(model, config, ranks) * share * 4 * copies


def _parameters_updated(model: Architecture, config: Config, ranks: int) -> float:
    """Counts the parameters whose optimizer state the fullest rank holds."""
    dense, sparse = _parameters_on_a_rank(model, config, config.layout)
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
