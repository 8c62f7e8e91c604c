"""MIX: how many demonstrations a step takes, and how much they weigh."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from torch import Tensor

from megatron_rl.algorithms.columns import ENTROPY, LOG_PROB, LossOutput, Mean
from megatron_rl.config import MixConfig


def demonstration_count(rollouts: int, ratio: float) -> int:
    exact = Fraction(str(ratio))  # In floats, 2 x 0.8 / 0.2 is above 8.
    return math.ceil(rollouts * exact / (1 - exact))


def demonstration_weight(config: MixConfig, steps_done: int) -> float:
    """Follows CHORD's schedule: up in a line, and then down by a cosine, where each is set."""
    peak, floor = config.expert_loss_weight, config.min_expert_loss_weight
    if steps_done < config.expert_loss_warmup_iters:
        return peak * steps_done / config.expert_loss_warmup_iters
    if config.expert_loss_decay_iters is None:
        return peak
    progress = (steps_done - config.expert_loss_warmup_iters) / config.expert_loss_decay_iters
    return floor + (peak - floor) * (1 + math.cos(math.pi * min(progress, 1))) / 2


@dataclass(frozen=True)
class DemonstrationLoss:
    """The negative log-likelihood. `token_weight` is one over the update's demonstrated tokens."""

    share: float
    token_weight: float
    weigh_by_uncertainty: bool

    @property
    def columns(self) -> tuple[str, ...]:
        return ()

    def __call__(self, columns: Mapping[str, Tensor]) -> LossOutput:
        log_probs, entropy = columns[LOG_PROB], columns[ENTROPY]
        losses = -log_probs
        if self.weigh_by_uncertainty:
            probabilities = log_probs.detach().exp()
            losses = losses * probabilities * (1 - probabilities)
        loss = losses.sum() * self.token_weight
        means = {
            "expert/nll": Mean(-log_probs.sum(), len(log_probs)),
            "expert/entropy": Mean(entropy.sum(), len(log_probs)),
        }
        return LossOutput(self.share * loss, {"expert/loss": loss}, means)
