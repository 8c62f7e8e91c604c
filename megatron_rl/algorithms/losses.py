"""The loss of one micro-batch, and each token's weight in the loss of an update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_rl.algorithms.columns import (
    ADVANTAGE,
    ENTROPY,
    IS_FRESH,
    KEPT_LOG_PROB,
    LISTED_LOG_PROBS,
    LOG_PROB,
    OLD,
    OLD_KEPT,
    REFERENCE,
    SAMPLE_ID,
    TEACHER,
    WEIGHT,
    LossOutput,
    Mean,
)
from megatron_rl.algorithms.surrogates import (
    MAX_LOG_RATIO,
    TrainedTokens,
    expected_score,
    importance_weights,
    off_policy_mask,
    token_losses,
)
from megatron_rl.config import LossConfig
from megatron_rl.record import FAR, KEPT_LOG_MASS, ROLLOUT_LOG_PROBS, TOP_LOG_PROBS, TOP_TOKENS


def k3_divergence(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    log_ratio = (reference_log_probs - log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


@dataclass(frozen=True)
class PolicyLoss:
    config: LossConfig
    weights_move: bool = False  # Whether the step has several updates, and so an older policy.
    share: float = 1.0  # Of the whole loss, under MIX.
    marks_fresh: bool = False  # Whether tokens can be stale, so that the others are measured alone.
    replays_sampling: bool = False  # Whether the tokens come with what the sampler kept.
    centres: bool = False  # Whether they come with the generator's likeliest others.

    @property
    def columns(self) -> tuple[str, ...]:
        optional = {
            OLD: self.weights_move,
            OLD_KEPT: self.weights_move and self.replays_sampling,
            KEPT_LOG_MASS: self.replays_sampling,
            TOP_TOKENS: self.replays_sampling or self.centres,
            TOP_LOG_PROBS: self.centres,
            REFERENCE: self.config.grpo_kl_beta,
            TEACHER: self.config.teacher_coef,
            IS_FRESH: self.marks_fresh,
        }
        return (
            SAMPLE_ID,
            ADVANTAGE,
            WEIGHT,
            ROLLOUT_LOG_PROBS,
            *(n for n in optional if optional[n]),
        )

    def without_regularisers(self) -> "PolicyLoss":
        """Returns the part of the loss that the rewards alone give."""
        config = replace(self.config, grpo_kl_beta=0.0, grpo_entropy_term_weight=0.0)
        return replace(self, config=replace(config, dppo_kl_tau=0.0, opd_teacher_load=None))

    def __call__(self, columns: Mapping[str, Tensor]) -> LossOutput:
        """Another model never saw the sampler's choice, so each KL is over the whole vocabulary."""
        config, weights, entropy = self.config, columns[WEIGHT], columns[ENTROPY]
        log_probs, old = self._now_and_before(columns, LOG_PROB, OLD)
        advantages, behaviour, sums = columns[ADVANTAGE], columns[ROLLOUT_LOG_PROBS], {}
        if config.teacher_coef:
            sums["teacher_kl"] = old - columns[TEACHER]
            advantages = advantages - config.teacher_coef * sums["teacher_kl"]
        if self.replays_sampling:
            log_probs, old = self._now_and_before(columns, KEPT_LOG_PROB, OLD_KEPT)
            behaviour = behaviour - columns[KEPT_LOG_MASS]
            sums["kept_mass"] = columns[KEPT_LOG_MASS].exp()
            sums["forced_token_share"] = (columns[TOP_TOKENS] >= 0).sum(dim=1) == 1
        has_behaviour = ~behaviour.isnan()
        behaviour = torch.where(has_behaviour, behaviour, old)
        tokens = TrainedTokens(log_probs, old, advantages, columns[SAMPLE_ID])
        surrogate = self._centred if config.use_score_centering else self._surrogate
        losses, found = surrogate(tokens, behaviour, columns)
        sums |= found | {"ppo_kl": old - log_probs, "entropy": entropy}

        loss = pg_loss = (losses * weights).sum()
        kl_loss = torch.zeros_like(loss)
        if config.grpo_kl_beta:
            kl_loss = (k3_divergence(columns[LOG_PROB], columns[REFERENCE]) * weights).sum()
            loss = loss + config.grpo_kl_beta * kl_loss
        if config.grpo_entropy_term_weight:
            loss = loss - config.grpo_entropy_term_weight * (entropy * weights).sum()

        means = {name: Mean(values.sum(), len(values)) for name, values in sums.items()}
        drift = (old - behaviour).abs()
        means["rollout_logprob_diff"] = Mean(drift.sum(), has_behaviour.sum())
        if self.marks_fresh:
            is_fresh = has_behaviour & columns[IS_FRESH]
            means["fresh_logprob_diff"] = Mean((drift * is_fresh).sum(), is_fresh.sum())
        terms = {"usual/loss": loss, "pg_loss": pg_loss, "kl_loss": kl_loss}
        return LossOutput(self.share * loss, terms, means)

    def _now_and_before(
        self, columns: Mapping[str, Tensor], output: str, old: str
    ) -> tuple[Tensor, Tensor]:
        return columns[output], columns[old] if self.weights_move else columns[output].detach()

    def _surrogate(
        self, tokens: TrainedTokens, behaviour: Tensor, columns: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns each token's loss, and metrics for each token."""
        config, old = self.config, tokens.old_log_probs
        given = replace(tokens, old_log_probs=behaviour) if config.loss_name == "dppo" else tokens
        losses, is_clipped = token_losses(given, config)
        found = {"pg_clipfrac": is_clipped}
        if config.use_opsm:
            # For a fresh token, the old policy is the generator's without its rounding.
            sampled = replace(tokens, old_log_probs=torch.where(columns[IS_FRESH], old, behaviour))
            found["opsm_clipfrac"] = off_policy_mask(sampled, config.opsm_delta)
            losses = losses * ~found["opsm_clipfrac"]
        if config.rl_importance_sampling_truncation_coef is not None:
            found["importance_weight"] = importance_weights(
                old - behaviour, tokens.sample_ids, config
            )
            losses = losses * found["importance_weight"]
        return losses, found

    def _centred(
        self, tokens: TrainedTokens, behaviour: Tensor, columns: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """REINFORCE with score centering. Its weights are of the present policy, not the old."""
        weights = importance_weights(
            tokens.log_probs.detach() - behaviour, tokens.sample_ids, self.config
        )
        scores, found = weights * tokens.log_probs, {"importance_weight": weights}
        if self.centres:
            trainer, generator = columns[LISTED_LOG_PROBS], columns[TOP_LOG_PROBS]
            is_listed = (columns[TOP_TOKENS] >= 0) & (generator > -FAR)
            if self.replays_sampling:
                trainer = trainer + (tokens.log_probs - columns[LOG_PROB])[:, None]
                generator = generator - columns[KEPT_LOG_MASS][:, None]
            scores = scores - expected_score(trainer, generator, is_listed, self.config)
            found["listed_mass"] = (generator.exp() * is_listed).sum(dim=1)
        return -tokens.advantages * scores, found


def token_weights(mode: str, token_counts: Sequence[int], max_response_len: int) -> list[float]:
    """Returns the weight of one trained token of each sample, given how many each has.

    The weights are fixed before the update is split, so neither the number of ranks nor the
    micro-batches can change the gradient.
    """
    tokens = sum(token_counts)
    sequences = sum(count > 0 for count in token_counts)
    match mode:
        case "token-mean":
            divisors = [tokens] * len(token_counts)
        case "seq-mean-token-mean":
            divisors = [sequences * count for count in token_counts]
        case "seq-mean-token-sum-norm":
            divisors = [sequences * max_response_len] * len(token_counts)
        case _:
            raise ValueError(f"unknown loss aggregation {mode!r}")
    return [1 / divisor if divisor else 0.0 for divisor in divisors]
