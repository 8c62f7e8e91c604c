"""The settings of the optimizer, the batch and the loss."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from megatron_rl.config.settings import (
    Requirement,
    Section,
    above_one,
    bad_set_names,
    below_one,
    choice,
    flag_name,
    fraction,
    non_negative,
    path,
    positive,
    positive_int,
    setting,
    switch,
    text,
    whole_number,
)

_SUPERVISED_ROWS = 32
_NOT_WITH_CENTERING = (
    *("policy_loss", "custom_loss_function_path", "eps_clip_c", "use_opsm"),
    *("importance_sampling_level", "opd_teacher_load"),
)


@dataclass(frozen=True)
class OptimizerSettings(Section):
    """Optimizer"""

    optimizer: str = choice("adam", ["adam", "sgd"], "adam is AdamW")
    lr: float = setting(1e-6, non_negative, "the peak learning rate")
    min_lr: float = setting(0.0, non_negative, "where the decay ends")
    lr_decay_style: str = choice(
        "constant", ["constant", "linear", "cosine", "inverse-square-root"], "moves once a step"
    )
    lr_decay_iters: int | None = setting(None, positive_int, "steps; default: the whole run")
    lr_warmup_iters: int = setting(0, whole_number, "steps")
    lr_warmup_init: float = setting(0.0, non_negative, "the first step's rate under warm-up")
    weight_decay: float = setting(0.01, non_negative, "not applied to norms and biases")
    adam_beta1: float = setting(0.9, below_one, "decay of the first moment")
    adam_beta2: float = setting(0.999, below_one, "decay of the second moment")
    adam_eps: float = setting(1e-8, positive, "added to Adam's denominator")
    sgd_momentum: float = setting(0.9, below_one, "for --optimizer sgd")
    clip_grad: float = setting(1.0, non_negative, "the largest gradient norm; 0 turns it off")

    @property
    def moments(self) -> tuple[str, ...]:
        """The names of the tensors that the optimizer keeps for each parameter."""
        if self.optimizer == "adam":
            return ("exp_avg", "exp_avg_sq")
        return ("momentum_buffer",) if self.sgd_momentum else ()

    def conflicts(self) -> Iterator[str]:
        for name in ("min_lr", "lr_warmup_init"):
            if getattr(self, name) > self.lr:
                yield f"{flag_name(name)} {getattr(self, name)} is above --lr {self.lr}"

    def idle(self) -> dict[str, str]:
        idle = {"sgd_momentum": "the optimizer is AdamW"}
        if self.optimizer == "sgd":
            idle = dict.fromkeys(["adam_beta1", "adam_beta2", "adam_eps"], "the optimizer is SGD")
        if self.lr_decay_style == "constant":
            idle |= dict.fromkeys(["min_lr", "lr_decay_iters"], "--lr-decay-style is constant")
        if not self.lr_warmup_iters:
            idle["lr_warmup_init"] = "there is no warm-up"
        return idle


@dataclass(frozen=True)
class BatchConfig(Section):
    """Length and batch"""

    train_iters: int | None = setting(None, positive_int, "steps", aliases=("--num-rollout",))
    num_epoch: float | None = setting(
        None, positive, "passes over the prompts, or else --expert-data"
    )
    grpo_prompts_per_step: int = setting(
        32, positive_int, "groups in a step", aliases=("--rollout-batch-size",)
    )
    grpo_group_size: int = setting(
        8, positive_int, "samples of each prompt", aliases=("--n-samples-per-prompt",)
    )
    dynamic_sampling_max_rounds: int | None = setting(
        None, positive_int, "DAPO: replace groups of equal rewards, in up to so many rounds"
    )
    over_sampling_batch_size: int | None = setting(
        None,
        positive_int,
        "prompts in such a round, by default a step's; or in the pool, by default twice as many",
    )
    partial_rollout: bool = switch(False, "unfinished samples go on under the next step's weights")
    partial_rollout_slice_len: int = setting(
        256, positive_int, "a step's rollout ends after a multiple of so many tokens"
    )
    max_weight_staleness: int = setting(
        4, whole_number, "no trained token comes from weights more than so many steps old"
    )
    partial_rollout_clock: str = choice(
        "tokens", ["tokens", "wall"], "wall: slow tools hold nothing up, but no run repeats"
    )
    global_batch_size: int | None = setting(
        None,
        positive_int,
        f"samples in an update; default: the whole step, or {_SUPERVISED_ROWS} if supervised",
    )
    grpo_iterations: int = setting(1, positive_int, "passes over a step's samples")
    micro_batch_size: int | None = setting(None, positive_int, "samples in a micro-batch")
    max_tokens_per_gpu: int | None = setting(
        None, positive_int, "tokens in a micro-batch; default: up to 4096, or 2048 on a CPU"
    )

    @property
    def samples_per_step(self) -> int:
        return self.grpo_prompts_per_step * self.grpo_group_size

    @property
    def groups_at_once(self) -> int:
        """Those in the pool, or in a round of dynamic sampling."""
        default = self.grpo_prompts_per_step * (2 if self.partial_rollout else 1)
        return self.over_sampling_batch_size or default

    @property
    def steps_in_pool(self) -> int:
        return -(-self.groups_at_once // self.grpo_prompts_per_step)

    def pooled_samples(self, replicas: int) -> int:
        """Returns a replica's share of a pool of partial rollouts, which all stay in its cache."""
        return -(-self.groups_at_once // replicas) * self.grpo_group_size * self.partial_rollout

    @property
    def rows_per_supervised_step(self) -> int:
        return self.global_batch_size or _SUPERVISED_ROWS

    @property
    def updates_per_step(self) -> int:
        size = self.global_batch_size or self.samples_per_step
        return -(-self.samples_per_step // size) * self.grpo_iterations

    def conflicts(self) -> Iterator[str]:
        if (self.over_sampling_batch_size or math.inf) < self.grpo_prompts_per_step:
            yield "--over-sampling-batch-size is below --grpo-prompts-per-step"

    def requirements(self) -> dict[str, Requirement]:
        pool = (self.partial_rollout, "--partial-rollout")
        return {
            "over_sampling_batch_size": (
                self.dynamic_sampling_max_rounds or self.partial_rollout,
                "--dynamic-sampling-max-rounds or --partial-rollout",
            ),
            "partial_rollout_slice_len": pool,
            "max_weight_staleness": pool,
            "partial_rollout_clock": pool,
        }


@dataclass(frozen=True)
class LossConfig(Section):
    """Loss"""

    advantage_estimator: str = choice(
        "grpo",
        ["grpo", "dr_grpo", "rloo", "reinforce_plus_plus_baseline", "gspo", "cispo", "gdpo", "ppo"],
        "gspo and cispo are grpo with that loss; ppo trains a critic",
    )
    policy_loss: str | None = choice(None, ["ppo", "gspo", "cispo", "dppo", "sapo"], "default: ppo")
    custom_advantage_function_path: str | None = setting(
        None, path, "your own estimator, as FILE.py:NAME or package.module.name", metavar="PATH"
    )
    custom_loss_function_path: str | None = setting(
        None, path, "your own policy loss, named likewise", metavar="PATH"
    )
    loss_aggregation: str = choice(
        "token-mean",
        ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum-norm"],
        "how token losses add up",
    )
    grpo_clamp_eps_lower: float = setting(0.2, fraction, "the ratio's clip below 1")
    grpo_clamp_eps_upper: float = setting(
        0.2, non_negative, "the ratio's clip above 1", aliases=("--eps-clip-high",)
    )
    eps_clip_c: float | None = setting(
        None, above_one, "dual clip: the largest ratio that counts where the advantage is negative"
    )
    dppo_mask_low: float = setting(0.2, fraction, "how far a token's probability may fall")
    dppo_mask_high: float = setting(0.2, fraction, "how far it may rise")
    dppo_kl_tau: float = setting(1e-3, non_negative, "the weight of the squared log-ratio")
    sapo_temperature_pos: float = setting(1.0, positive, "of the gate, for a positive advantage")
    sapo_temperature_neg: float = setting(1.05, positive, "of the gate, for any other")
    use_opsm: bool = switch(False, "mask negative advantages in a sample that has gone off-policy")
    opsm_delta: float = setting(1e-4, non_negative, "the mean log-ratio from which it has")
    use_score_centering: bool = switch(False, "REINFORCE, less its mean under the generator")
    score_centering_top_k: int = setting(128, positive_int, "the tokens that this mean lists")
    rollout_sampling_replay: bool | None = switch(
        None, "normalise log-probs over what top-p and top-k kept; default: on"
    )
    grpo_kl_beta: float = setting(
        0.0, non_negative, "the weight of KL to the initial model", aliases=("--kl-loss-coef",)
    )
    ref_load: str | None = setting(
        None, path, "another model or checkpoint for that KL", metavar="NAME_OR_DIR"
    )
    opd_teacher_load: str | None = setting(
        None, path, "distil this model or checkpoint, on-policy", metavar="NAME_OR_DIR"
    )
    opd_kl_coef: float | None = setting(None, positive, "the weight of KL to the teacher (1)")
    opd_teacher_only: bool | None = switch(None, "rewards are only logged, and grade evaluations")
    offload_frozen_models: bool | None = switch(
        None, "the teacher and the KL reference wait in host memory between uses"
    )
    grpo_entropy_term_weight: float = setting(
        0.0, non_negative, "the weight of an entropy bonus", aliases=("--entropy-coef",)
    )
    grpo_filter_groups_with_same_reward: bool = switch(False, "leave such groups out of the loss")
    rl_importance_sampling_truncation_coef: float | None = setting(
        None,
        positive,
        "weight tokens by trainer / generator probability, up to this; default: 2 if off-policy",
    )
    importance_sampling_level: str = choice(
        "token", ["token", "sequence"], "sequence: the product of a sample's token weights"
    )
    importance_sampling_mode: str = choice(
        "truncate", ["truncate", "mask"], "mask: a weight out of bounds becomes 0"
    )
    tis_clip_low: float = setting(0.0, fraction, "the importance weight's lower bound")
    use_rollout_routing_replay: bool = switch(False, "train on the experts that generation chose")
    overlong_buffer_len: int | None = setting(
        None, positive_int, "DAPO's penalty grows over so many of the last allowed tokens"
    )
    overlong_penalty_factor: float = setting(1.0, positive, "that penalty at the length limit")

    @property
    def loss_name(self) -> str:
        implied = (
            self.advantage_estimator if self.advantage_estimator in ("gspo", "cispo") else None
        )
        return self.policy_loss or implied or "ppo"

    @property
    def has_critic(self) -> bool:
        return self.advantage_estimator == "ppo"

    @property
    def is_corrected(self) -> bool:
        """Whether the loss allows for a generator that differs from the trainer."""
        return bool(self.rl_importance_sampling_truncation_coef) or self.loss_name == "dppo"

    @property
    def teacher_coef(self) -> float:
        return (self.opd_kl_coef or 1.0) if self.opd_teacher_load else 0.0

    @property
    def has_regularisers(self) -> bool:
        """Whether any term has a gradient without a reward."""
        pull = self.loss_name == "dppo" and self.dppo_kl_tau
        return bool(self.grpo_kl_beta or self.grpo_entropy_term_weight or self.teacher_coef or pull)

    def conflicts(self) -> Iterator[str]:
        implied = replace(self, policy_loss=None).loss_name
        if implied != "ppo" and (self.loss_name != implied or self.custom_loss_function_path):
            yield f"--advantage-estimator {implied} picks that loss; use grpo with another one"
        if self.custom_loss_function_path and self.policy_loss:
            yield "give --policy-loss or --custom-loss-function-path, not both"
        if self.custom_advantage_function_path and self.is_set("advantage_estimator"):
            yield "give --advantage-estimator or --custom-advantage-function-path, not both"
        if self.tis_clip_low > (self.rl_importance_sampling_truncation_coef or 1):
            yield "--tis-clip-low is above --rl-importance-sampling-truncation-coef"
        if self.loss_name == "dppo" and self.rl_importance_sampling_truncation_coef:
            yield (
                "--policy-loss dppo divides by the generator's probability itself; leave out "
                "--rl-importance-sampling-truncation-coef"
            )
        for name in _NOT_WITH_CENTERING if self.use_score_centering else ():
            if self.is_set(name):
                yield f"--use-score-centering cannot go with {flag_name(name)}"
        if self.use_score_centering and implied != "ppo":
            yield f"--use-score-centering is a loss of its own; use grpo in place of {implied}"

    def requirements(self) -> dict[str, Requirement]:
        weighting = ["importance_sampling_level", "importance_sampling_mode", "tis_clip_low"]
        cap = self.rl_importance_sampling_truncation_coef
        return {
            **dict.fromkeys(weighting, (cap, "--rl-importance-sampling-truncation-coef")),
            "opd_kl_coef": (self.opd_teacher_load, "--opd-teacher-load"),
            "opd_teacher_only": (self.opd_teacher_load, "--opd-teacher-load"),
            "eps_clip_c": (self.loss_name in ("ppo", "gspo"), "--policy-loss ppo or gspo"),
            **{
                name: (self.loss_name == name[:4], f"--policy-loss {name[:4]}")
                for name in self.names()
                if name.startswith(("dppo_", "sapo_"))
            },
            "opsm_delta": (self.use_opsm, "--use-opsm"),
            "score_centering_top_k": (self.use_score_centering, "--use-score-centering"),
            "overlong_penalty_factor": (self.overlong_buffer_len, "--overlong-buffer-len"),
        }

    def idle(self) -> dict[str, str]:
        clips = ["grpo_clamp_eps_lower", "grpo_clamp_eps_upper", "eps_clip_c"]
        if self.use_score_centering or self.loss_name in ("dppo", "sapo"):
            return dict.fromkeys(clips, "this loss clips no ratio")
        return dict.fromkeys(
            clips if self.custom_loss_function_path else (), "the loss is your own"
        )


@dataclass(frozen=True)
class MixConfig(Section):
    """Supervised fine-tuning and MIX"""

    expert_data: str | None = setting(
        None, text, "answers to train on: alone, or beside --prompt-data as MIX", metavar="PATH"
    )
    eval_expert_data: tuple[tuple[str, str], ...] = setting(
        (),
        text,
        "held-out answers, for their loss; repeatable",
        metavar=("NAME", "PATH"),
        many=True,
    )
    expert_data_ratio: float = setting(0.5, below_one, "the experts' share of a step's samples")
    expert_loss_weight: float = setting(0.1, fraction, "their share of the loss, at its peak")
    expert_loss_warmup_iters: int = setting(0, whole_number, "steps up to that peak")
    expert_loss_decay_iters: int | None = setting(None, positive_int, "steps down, by a cosine")
    min_expert_loss_weight: float = setting(0.0, fraction, "where that decay ends")
    expert_token_weighting: str = choice("none", ["none", "chord"], "chord: by p(1 - p)")

    def conflicts(self) -> Iterator[str]:
        if self.min_expert_loss_weight > self.expert_loss_weight:
            yield "--min-expert-loss-weight is above --expert-loss-weight"
        yield from bad_set_names("--eval-expert-data", self.eval_expert_data)

    def requirements(self) -> dict[str, Requirement]:
        training = [name for name in self.names() if name != "eval_expert_data"]
        return {
            **dict.fromkeys(training, (self.expert_data, "--expert-data")),
            "min_expert_loss_weight": (self.expert_loss_decay_iters, "--expert-loss-decay-iters"),
        }
