"""MIX: how many expert samples a step takes, and how much they weigh."""

import math
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from megatron_rl.config import MixConfig


def expert_count(rollouts: int, ratio: float) -> int:
    exact = Fraction(str(ratio))  # In floats, 2 x 0.8 / 0.2 is above 8.
    return math.ceil(rollouts * exact / (1 - exact))


def expert_weight(config: MixConfig, steps_done: int) -> float:
    """CHORD's schedule: up in a line, then down by a cosine. Without either, constant."""
    peak, floor = config.expert_loss_weight, config.min_expert_loss_weight
    if steps_done < config.expert_loss_warmup_iters:
        return peak * steps_done / config.expert_loss_warmup_iters
    if config.expert_loss_decay_iters is None:
        return peak
    progress = (steps_done - config.expert_loss_warmup_iters) / config.expert_loss_decay_iters
    return floor + (peak - floor) * (1 + math.cos(math.pi * min(progress, 1))) / 2


@dataclass(frozen=True)
class ExpertLoss:
    """The negative log-likelihood. `token_weight` is one over the update's expert tokens."""

    share: float
    token_weight: float
    weigh_by_uncertainty: bool

    def __call__(self, log_probs: Tensor, entropy: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        losses = -log_probs
        if self.weigh_by_uncertainty:
            probabilities = log_probs.detach().exp()
            losses = losses * probabilities * (1 - probabilities)
        loss = losses.sum() * self.token_weight
        sums = {
            "loss": self.share * loss,
            "expert/loss": loss,
            "expert/nll": -log_probs.sum(),
            "expert/entropy": entropy.sum(),
            "expert/tokens": torch.tensor(len(log_probs)),
        }
        return self.share * loss, {name: value.detach().double() for name, value in sums.items()}
