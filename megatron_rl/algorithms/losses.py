"""The loss of one micro-batch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_rl.algorithms.surrogates import (
    MAX_LOG_RATIO,
    Tokens,
    importance_weights,
    token_losses,
)
from megatron_rl.config import LossConfig


def k3_divergence(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    log_ratio = (reference_log_probs - log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


@dataclass(frozen=True)
class PolicyLoss:
    """Every tensor has an entry for each trained token; `weights` hold the update's denominator."""

    config: LossConfig
    advantages: Tensor
    sample_ids: Tensor
    weights: Tensor
    rollout_log_probs: Tensor
    old_log_probs: Tensor | None  # None: the weights have not moved since the step began.
    reference_log_probs: Tensor | None
    share: float = 1.0  # Of the whole loss, under MIX.

    def without_regularisers(self) -> "PolicyLoss":
        config = replace(self.config, grpo_kl_beta=0.0, grpo_entropy_term_weight=0.0)
        return replace(self, config=config, reference_log_probs=None)

    def __call__(self, log_probs: Tensor, entropy: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and sums that add up over micro-batches and ranks."""
        config = self.config
        old = log_probs.detach() if self.old_log_probs is None else self.old_log_probs
        tokens = Tokens(log_probs, old, self.advantages, self.sample_ids)
        surrogate, is_clipped = token_losses(tokens, config)
        has_rollout = ~self.rollout_log_probs.isnan()
        drift = torch.where(has_rollout, old - self.rollout_log_probs, 0)
        corrections = torch.ones_like(drift)
        if config.rl_importance_sampling_truncation_coef is not None:
            corrections = importance_weights(drift, self.sample_ids, config)

        loss = pg_loss = (surrogate * corrections * self.weights).sum()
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
            "importance_weight": corrections.sum(),
            "tokens": loss.new_tensor(len(log_probs)),
            "rollout_tokens": has_rollout.sum(),
        }
        return self.share * loss, {name: value.detach().double() for name, value in sums.items()}
