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
    return {"ppo": ppo, "gspo": gspo, "cispo": cispo}[config.loss_name](tokens, config)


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


def importance_weights(log_ratio: Tensor, sample_ids: Tensor, config: LossConfig) -> Tensor:
    """`log_ratio` is the log of the old policy's probability over the generator's."""
    if config.importance_sampling_level == "sequence":
        log_ratio = over_samples(log_ratio, sample_ids, "sum")
    ratio = log_ratio.exp()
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
