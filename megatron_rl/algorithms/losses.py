"""The loss of one micro-batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_rl.config import LossConfig

_MAX_LOG_RATIO = 20.0  # Keeps exp() and its gradient finite.


def clipped_surrogate(
    log_ratio: Tensor, advantages: Tensor, eps_lower: float, eps_upper: float
) -> tuple[Tensor, Tensor]:
    """PPO's loss for each token, and whether the clip decided it."""
    ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - eps_lower, 1 + eps_upper)
    is_clipped = clipped > plain
    return torch.where(is_clipped, clipped, plain), is_clipped


def k3_divergence(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    log_ratio = (reference_log_probs - log_probs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


@dataclass(frozen=True)
class PolicyLoss:
    """Every tensor has an entry for each trained token; `weights` hold the update's denominator."""

    config: LossConfig
    advantages: Tensor
    weights: Tensor
    rollout_log_probs: Tensor
    old_log_probs: Tensor | None  # None: the weights have not moved since the step began.
    reference_log_probs: Tensor | None
    share: float = 1.0  # Of the whole loss, under MIX.

    def __call__(self, log_probs: Tensor, entropy: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and sums that add up over micro-batches and ranks."""
        config = self.config
        old = log_probs.detach() if self.old_log_probs is None else self.old_log_probs
        surrogate, is_clipped = clipped_surrogate(
            log_probs - old,
            self.advantages,
            config.grpo_clamp_eps_lower,
            config.grpo_clamp_eps_upper,
        )
        has_rollout = ~self.rollout_log_probs.isnan()
        drift = torch.where(has_rollout, old - self.rollout_log_probs, 0)
        if config.rl_importance_sampling_truncation_coef is not None:
            cap = config.rl_importance_sampling_truncation_coef
            surrogate = surrogate * drift.exp().clamp(max=cap)

        loss = pg_loss = (surrogate * self.weights).sum()
        kl_loss = torch.zeros_like(loss)
        if self.reference_log_probs is not None:
            kl_loss = (k3_divergence(log_probs, self.reference_log_probs) * self.weights).sum()
            loss = loss + config.grpo_kl_beta * kl_loss
        if config.grpo_entropy_term_weight:
            loss = loss - config.grpo_entropy_term_weight * (entropy * self.weights).sum()

        sums = {
            "loss": self.share * loss,
            "usual/loss": loss,
            "pg_loss": pg_loss,
            "kl_loss": kl_loss,
            "pg_clipfrac": is_clipped.sum(),
            "ppo_kl": (old - log_probs).sum(),
            "entropy": entropy.sum(),
            "rollout_logprob_diff": drift.abs().sum(),
            "tokens": loss.new_tensor(len(log_probs)),
            "rollout_tokens": has_rollout.sum(),
        }
        return self.share * loss, {name: value.detach().double() for name, value in sums.items()}
