"""The settings of PPO's critic, and of the advantages that come from its values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from megatron_rl.config.learning import OptimizerSettings
from megatron_rl.config.settings import (
    Section,
    fraction,
    non_negative,
    path,
    positive,
    setting,
    switch,
    whole_number,
)


@dataclass(frozen=True)
class CriticConfig(Section):
    """Critic, under --advantage-estimator ppo"""

    gamma: float = setting(1.0, fraction, "the discount for each trained token")
    lambd: float = setting(1.0, fraction, "GAE's lambda")
    length_adaptive_alpha: float | None = setting(
        None, positive, "VAPO: lambda is 1 - 1 / (alpha x tokens), and 1 for the critic's targets"
    )
    value_clip: float = setting(0.2, positive, "how far a step may move a value")
    normalize_advantages: bool = switch(False, "whiten them over the step's trained tokens")
    kl_coef: float = setting(0.0, non_negative, "the weight of KL to the reference, as a reward")
    num_critic_only_steps: int = setting(0, whole_number, "a new critic trains alone for so many")
    critic_lr: float | None = setting(None, non_negative, "default: --lr")
    critic_lr_warmup_iters: int | None = setting(
        None, whole_number, "steps; default: --lr-warmup-iters"
    )
    critic_load: str | None = setting(
        None,
        path,
        "a model, reward model or checkpoint to start from; default: the initial model",
        metavar="NAME_OR_DIR",
    )
    offload_critic: bool = switch(False, "it waits in host memory, with its optimizer")

    def optimizer(self, policy: OptimizerSettings) -> OptimizerSettings:
        lr = policy.lr if self.critic_lr is None else self.critic_lr
        warmup = self.critic_lr_warmup_iters
        return replace(
            policy,
            lr=lr,
            min_lr=min(policy.min_lr, lr),
            lr_warmup_init=min(policy.lr_warmup_init, lr),
            lr_warmup_iters=policy.lr_warmup_iters if warmup is None else warmup,
        )

    def conflicts(self) -> Iterator[str]:
        if self.length_adaptive_alpha and self.is_set("lambd"):
            yield "give --lambd or --length-adaptive-alpha, not both"
