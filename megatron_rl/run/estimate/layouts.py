"""The other layouts that a run could take, on its own GPUs or on more."""

import math
from collections.abc import Iterator
from itertools import product

from megatron_rl.backends.megatron.layout import check_frozen_model, placement_problems
from megatron_rl.backends.megatron.memory.state import Models
from megatron_rl.config import Config
from megatron_rl.errors import InputError
from megatron_rl.run.estimate.changes import Change, joined
from megatron_rl.run.estimate.estimator import Estimator

_MOST_TP = 8  # Beyond a node's GPUs, TP is too slow to suggest.
_MOST_PP, _MOST_CP, _MOST_EP = 16, 8, 64
_RANKS_FACTORS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_COST_OF_TWICE_THE_GPUS = 12
_DENSE = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")


def other_layouts(estimator: Estimator, world_size: int) -> Iterator[Change]:
    """Yields those whose sizes divide the ranks, which `is_valid` has yet to check."""
    config, models = estimator.plan.config, estimator.models
    if not isinstance(models, Models):
        return  # Under the hf backend, every rank holds everything.
    apart = config.placement.rollout_num_gpus
    for factor in _RANKS_FACTORS:
        settings = {"rollout_num_gpus": apart * factor} if apart and factor > 1 else {}
        more = Change(settings, _COST_OF_TWICE_THE_GPUS * math.log2(factor), factor)
        for sizes in product(*_larger_sizes(config, models)):
            change = joined(more, *sizes)
            split = (change.settings.get(name, getattr(config.layout, name)) for name in _DENSE)
            if change.cost and (world_size - (apart or 0)) * factor % math.prod(split) == 0:
                yield change


def _larger_sizes(config: Config, models: Models) -> Iterator[list[Change]]:
    """Yields the choices for each size, of which the first leaves it as it is."""
    tp, pp, cp, ep = config.layout.sizes.values()
    if models.trained.experts:
        yield _doubling("expert_model_parallel_size", ep, _MOST_EP, cost=3)
    yield _doubling("tensor_model_parallel_size", tp, _MOST_TP, cost=5)
    yield _doubling("pipeline_model_parallel_size", pp, _MOST_PP, cost=5.5)
    yield _doubling("context_parallel_size", cp, _MOST_CP, cost=7)
    # Unless it was given sizes of its own, the generator follows the trainer.
    if size := config.placement.rl_inference_tensor_model_parallel_size:
        yield _doubling("rl_inference_tensor_model_parallel_size", size, _MOST_TP, cost=3)


def _doubling(name: str, now: int, most: int, cost: float) -> list[Change]:
    sizes = [now << shift for shift in range(1, most.bit_length()) if now << shift <= most]
    return [Change(), *(Change({name: size}, cost + place) for place, size in enumerate(sizes))]


def is_valid(estimator: Estimator, config: Config, ranks: int) -> bool:
    if not isinstance(models := estimator.models, Models):
        return True
    if any(placement_problems(models.trained, config.layout, config.placement, ranks)):
        return False
    try:
        for other in models.others.values():
            check_frozen_model(other, config.layout)
    except InputError:
        return False
    return True
