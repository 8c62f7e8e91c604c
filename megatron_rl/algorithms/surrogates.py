"""The policy's loss for each token, and the weights that correct for who sampled it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_rl.config import LossConfig
from megatron_rl.errors import RunError
from megatron_rl.util.text import excerpt
from megatron_rl.util.user_code import call_with_limit, load_function

LOSS_FLAG = "--custom-loss-function-path"
MAX_LOG_RATIO = 20.0  # Keeps exp() and its gradient finite.
_LEAST_TAIL = 1e-6


@dataclass(frozen=True)
class TrainedTokens:
    """An entry for each trained token. A sample's tokens are adjacent, and share an id."""

    log_probs: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    sample_ids: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.log_probs - self.old_log_probs


def token_losses(tokens: TrainedTokens, config: LossConfig) -> tuple[Tensor, Tensor]:
    """Returns the losses, and whether a clip decided each."""
    if path := config.custom_loss_function_path:
        return _users_losses(path, tokens), torch.zeros_like(tokens.sample_ids, dtype=torch.bool)
    losses = {"ppo": ppo, "gspo": gspo, "cispo": cispo, "dppo": dppo, "sapo": sapo}
    return losses[config.loss_name](tokens, config)


def ppo(tokens: TrainedTokens, config: LossConfig) -> tuple[Tensor, Tensor]:
    return _clipped(_ratio(tokens.log_ratio), tokens.advantages, config)


def gspo(tokens: TrainedTokens, config: LossConfig) -> tuple[Tensor, Tensor]:
    """Each token takes its sample's ratio as its value, and its own share of the gradient."""
    mean = over_samples(tokens.log_ratio.detach(), tokens.sample_ids, "mean")
    ratio = _ratio(mean + (tokens.log_probs - tokens.log_probs.detach()))
    return _clipped(ratio, tokens.advantages, config)


def cispo(tokens: TrainedTokens, config: LossConfig) -> tuple[Tensor, Tensor]:
    """Clips the weight and not the update, so every token keeps a gradient."""
    ratio = _ratio(tokens.log_ratio.detach())
    weights = _bounded(ratio, config)
    return -weights * tokens.advantages * tokens.log_probs, weights != ratio


def dppo(tokens: TrainedTokens, config: LossConfig) -> tuple[Tensor, Tensor]:
    """The old policy is the generator's, and the trust region bounds probabilities, not ratios."""
    rise = tokens.log_probs.exp() - tokens.old_log_probs.exp()
    is_masked = torch.where(
        tokens.advantages > 0, rise > config.dppo_mask_high, rise < -config.dppo_mask_low
    )
    gains = torch.where(is_masked, 0, tokens.advantages * _ratio(tokens.log_ratio))
    return config.dppo_kl_tau * tokens.log_ratio.square() - gains, is_masked


def sapo(tokens: TrainedTokens, config: LossConfig) -> tuple[Tensor, Tensor]:
    """A smooth gate takes the clip's place. Its slope is 1 at a ratio of 1."""
    is_positive = tokens.advantages > 0
    slopes = torch.where(is_positive, config.sapo_temperature_pos, config.sapo_temperature_neg)
    gates = (slopes * (_ratio(tokens.log_ratio) - 1)).sigmoid() * 4 / slopes
    return -gates * tokens.advantages, torch.zeros_like(is_positive)


def off_policy_mask(tokens: TrainedTokens, delta: float) -> Tensor:
    """Returns which tokens OPSM drops: those pushed down in a sample that has fallen already."""
    fall = over_samples(-tokens.log_ratio.detach(), tokens.sample_ids, "mean")
    return (tokens.advantages < 0) & (fall > delta)


def expected_score(
    trainer: Tensor, generator: Tensor, is_listed: Tensor, config: LossConfig
) -> Tensor:
    """Returns a term whose gradient is the weighted score's mean under the generator.

    Both have log-probabilities of the listed tokens. Over all others, the generator is taken to
    be proportional to the trainer, whose own scores have a mean of 0.
    """
    with torch.no_grad():
        p, q = (torch.where(is_listed, own.exp(), 0) for own in (trainer, generator))
        p_tail, q_tail = ((1 - own.sum(1, keepdim=True)).clamp(min=_LEAST_TAIL) for own in (p, q))
        in_tail = q_tail / p_tail * bounded_weights(p_tail / q_tail, config)
        shares = q * bounded_weights(_ratio(trainer - generator), config) - in_tail * p
    return (shares * trainer).sum(dim=1)


def importance_weights(log_ratio: Tensor, sample_ids: Tensor, config: LossConfig) -> Tensor:
    """`log_ratio` is the log of the old policy's probability over the generator's."""
    if config.importance_sampling_level == "sequence":
        log_ratio = over_samples(log_ratio, sample_ids, "sum")
    return bounded_weights(log_ratio.exp(), config)


def bounded_weights(ratio: Tensor, config: LossConfig) -> Tensor:
    if config.rl_importance_sampling_truncation_coef is None:
        return torch.ones_like(ratio)
    bounded = ratio.clamp(config.tis_clip_low, config.rl_importance_sampling_truncation_coef)
    return (
        bounded if config.importance_sampling_mode == "truncate" else bounded * (bounded == ratio)
    )


def over_samples(values: Tensor, sample_ids: Tensor, reduction: str) -> Tensor:
    """Gives each token its sample's sum or mean."""
    if not len(values):
        return values
    _, places, lengths = sample_ids.unique_consecutive(return_inverse=True, return_counts=True)
    return torch.segment_reduce(values, reduction, lengths=lengths)[places]


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _bounded(ratio: Tensor, config: LossConfig) -> Tensor:
    return ratio.clamp(1 - config.grpo_clamp_eps_lower, 1 + config.grpo_clamp_eps_upper)


def _clipped(ratio: Tensor, advantages: Tensor, config: LossConfig) -> tuple[Tensor, Tensor]:
    plain, clipped = -advantages * ratio, -advantages * _bounded(ratio, config)
    losses = torch.where(clipped > plain, clipped, plain)
    if config.eps_clip_c:
        is_capped = (advantages < 0) & (ratio > config.eps_clip_c)
        losses = torch.where(is_capped, -advantages * config.eps_clip_c, losses)
    return losses, losses != plain


def _users_losses(path: str, tokens: TrainedTokens) -> Tensor:
    if not len(tokens.log_probs):
        return tokens.log_probs
    function = load_function(path, LOSS_FLAG)
    losses = call_with_limit(LOSS_FLAG, lambda: function(**vars(tokens)))
    if not (isinstance(losses, Tensor) and losses.shape == tokens.log_probs.shape):
        found = tuple(losses.shape) if isinstance(losses, Tensor) else excerpt(repr(losses))
        raise RunError(f"{LOSS_FLAG} must return a tensor with a loss for each token, not {found}")
    if not losses.requires_grad:
        raise RunError(f"{LOSS_FLAG} returned losses that have no gradient")
    return losses
