"""The settings that save memory within a layout. Only a shorter context changes what is learned."""

import math
from collections.abc import Iterator
from itertools import islice, takewhile

from megatron_rl.backends.megatron.memory.parts import Hardware
from megatron_rl.batch.packing import Packing
from megatron_rl.config import Config
from megatron_rl.config.megatron_flags import offloaded_fraction
from megatron_rl.run.estimate.changes import Change, Ladder
from megatron_rl.run.estimate.estimator import Estimator
from megatron_rl.run.estimate.workload import episode_tokens, workload_of
from megatron_rl.runtime.device import CPU_CACHE_BYTES

_CACHE = "inference_dynamic_batching_buffer_size_gb"
_FEWEST_TOKENS, _FEWEST_REQUESTS = 512, 8


def savings(estimator: Estimator, config: Config, ranks: int, hardware: Hardware) -> list[Ladder]:
    ladders = [_micro_batches(estimator, config, hardware), _context(estimator, config)]
    if config.model.train_backend == "megatron":
        ladders += [*_in_megatron(config, ranks), _cache(estimator, config, ranks, hardware)]
    elif config.needs_generator:
        name = "inference_dynamic_batching_max_requests"
        ladders.append(_halving(name, getattr(config.sampling, name), _FEWEST_REQUESTS, cost=2))
    if not hardware.is_cpu:
        ladders += _offloads(config)
    return [ladder for ladder in ladders if ladder]


def _in_megatron(config: Config, ranks: int) -> Iterator[Ladder]:
    layout = config.layout
    tp, pp, _, _ = layout.sizes.values()
    if config.replay.debug_rollout_only:
        return
    has_peers = ranks - (config.placement.rollout_num_gpus or 0) > tp * pp
    if has_peers and not layout.use_distributed_optimizer:
        yield [Change({"use_distributed_optimizer": True}, 1)]
    if tp > 1 and not layout.sequence_parallel:
        yield [Change({"sequence_parallel": True}, 1)]
    is_full = (layout.recompute_method, layout.recompute_num_layers) == ("uniform", 1)
    # A later flag cannot take back the two that ask for selective recompute.
    if not (is_full or layout.recompute_modules or layout.recompute_activations):
        full = {"recompute_granularity": "full", "recompute_method": "uniform"}
        yield [Change(full | {"recompute_num_layers": 1}, 4)]


def _offloads(config: Config) -> Iterator[Ladder]:
    loss, placement = config.loss, config.placement
    has_reference = loss.grpo_kl_beta and (loss.ref_load or not config.adapter.is_on)
    if (has_reference or loss.opd_teacher_load) and not loss.offload_frozen_models:
        yield [Change({"offload_frozen_models": True}, 2)]
    if config.model.train_backend != "megatron" or config.replay.debug_rollout_only:
        return
    fraction = offloaded_fraction(config.megatron)
    can_make_room = config.needs_generator and config.model.bf16 and not placement.rollout_num_gpus
    if can_make_room and fraction in (0, 1) and not placement.rl_offload_optimizer_during_inference:
        yield [Change({"rl_offload_optimizer_during_inference": True}, 3)]
    if "optimizer_cpu_offload" in config.megatron:
        yield [Change({"optimizer_offload_fraction": 1.0}, 4)] if fraction < 1 else []
    elif config.optimizer.optimizer == "adam":
        yield [Change({"optimizer_cpu_offload": True, "use_distributed_optimizer": True}, 9)]


def _micro_batches(estimator: Estimator, config: Config, hardware: Hardware) -> Ladder:
    if size := config.batch.micro_batch_size:
        return _halving("micro_batch_size", size, 1, cost=2)
    work = workload_of(config, estimator.lengths, estimator.plan.limit)
    if not work.updates:
        return []
    now = Packing(max_tokens=config.batch.max_tokens_per_gpu).token_limit(hardware.device, 0, 0)
    # Below the longest sample, a lower limit saves nothing more.
    longest = max(one.length for one in work.updates) // config.layout.context_parallel_size
    return _halving("max_tokens_per_gpu", now, max(longest // 2 + 1, _FEWEST_TOKENS), cost=2)


def _context(estimator: Estimator, config: Config) -> Ladder:
    """A limit that the user chose is left alone, but the default is the model's whole context."""
    if not config.episodes.is_on or config.episodes.rollout_max_context_len:
        return []
    least = 2 * config.sampling.rollout_max_response_len
    now = episode_tokens(config, estimator.plan.limit)
    return _halving("rollout_max_context_len", now, least, cost=6, step=0.1)


def _cache(estimator: Estimator, config: Config, ranks: int, hardware: Hardware) -> Ladder:
    """A cache of a fixed size may be too large for the device, or too small for one sequence."""
    now = getattr(config.sampling, _CACHE) or (CPU_CACHE_BYTES / 2**30 if hardware.is_cpu else 0)
    if not (now and config.needs_generator):
        return []

    def holds_one(size: float) -> bool:
        changed = Change({_CACHE: size}).applied_to(config)
        decoding = estimator.estimate(changed, ranks, hardware).decoding
        return not (decoding and decoding.problem)

    powers = range(math.ceil(math.log2(now)) - 1, -4, -1)
    if holds_one(now):
        sizes = list(takewhile(holds_one, (2**power for power in powers)))
    else:
        sizes = list(islice(filter(holds_one, (2**power for power in range(-3, 11))), 1))
    return [Change({_CACHE: size}, 1 + place / 2) for place, size in enumerate(sizes)]


def _halving(name: str, now: int, least: int, cost: float, step: float = 0.5) -> Ladder:
    values = [now >> shift for shift in range(1, now.bit_length()) if now >> shift >= least]
    return [Change({name: value}, cost + step * place) for place, value in enumerate(values)]
