"""A run's settings. Each field is a flag of the same name, and each class a group in --help."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

from megatron_rl.config.settings import (
    above_one,
    below_one,
    choice,
    fraction,
    json_object,
    non_negative,
    path,
    positive,
    positive_int,
    setting,
    switch,
    text,
    top_k_count,
    url,
    wait,
    weight,
    whole_number,
    zero_or_one,
)
from megatron_rl.samples import SampleMixin, SamplingParams

ARITHMETIC = "builtin:arithmetic"


@dataclass(frozen=True)
class ModelConfig:
    """Model"""

    hf_checkpoint: str = setting("", path, "a Hugging Face name or folder", metavar="NAME_OR_DIR")
    pretrained_checkpoint: str | None = setting(
        None, path, "start from a torch_dist checkpoint's weights instead", metavar="DIR"
    )
    train_backend: str = choice("megatron", ["megatron", "hf"], "hf: any causal LM, data-parallel")
    bf16: bool = switch(False, "bf16 with fp32 masters; the default where the hardware has bf16")
    fp32: bool = switch(False, "fp32 throughout")
    transformer_impl: str | None = choice(
        None, ["local", "transformer_engine"], "default: Transformer Engine where it works"
    )
    make_vocab_size_divisible_by: int = setting(128, positive_int, "padding of each TP shard")
    seed: int = setting(1234, whole_number, "keys the order of prompts and the sampling")


@dataclass(frozen=True)
class LayoutConfig:
    """Layout"""

    tensor_model_parallel_size: int = setting(1, positive_int, "TP")
    pipeline_model_parallel_size: int = setting(1, positive_int, "PP")
    context_parallel_size: int = setting(1, positive_int, "CP: splits a micro-batch's tokens")
    expert_model_parallel_size: int = setting(1, positive_int, "EP: splits a layer's experts")
    num_layers_per_virtual_pipeline_stage: int | None = setting(
        None, positive_int, "interleave the pipeline, in chunks of so many layers"
    )
    decoder_first_pipeline_num_layers: int | None = setting(
        None, positive_int, "the first stage's layers; default: as even as can be"
    )
    decoder_last_pipeline_num_layers: int | None = setting(
        None, positive_int, "the last stage's layers"
    )
    sequence_parallel: bool = switch(False, "split the norms' activations over TP")
    use_distributed_optimizer: bool = switch(False, "split the optimizer's state over DP")
    recompute_granularity: str | None = choice(None, ["full", "selective"], "what to recompute")
    recompute_method: str | None = choice(None, ["uniform", "block"], "for full recompute")
    recompute_num_layers: int | None = setting(None, positive_int, "for full recompute")
    recompute_modules: tuple[str, ...] | None = choice(
        None, ["core_attn", "layernorm", "mlp"], "for selective recompute", many=True
    )
    recompute_activations: bool = switch(False, "the same as --recompute-granularity selective")
    distributed_timeout_minutes: float = setting(10, wait, "how long a rank waits for a peer")

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "TP": self.tensor_model_parallel_size,
            "PP": self.pipeline_model_parallel_size,
            "CP": self.context_parallel_size,
            "EP": self.expert_model_parallel_size,
        }

    def replicas(self, ranks: int) -> int:
        """DP. Experts are spread over the same ranks, so EP takes none of its own."""
        return ranks // math.prod(size for name, size in self.sizes.items() if name != "EP")

    def describe(self, ranks: int) -> str:
        tp, pp, cp, ep = self.sizes.values()
        dense = f"TP {tp} x PP {pp}{f' x CP {cp}' * (cp > 1)} x DP {self.replicas(ranks)}"
        return dense + f" with EP {ep}" * (ep > 1)

    def stages(self, layers: int) -> list[list[range]]:
        """The layers of each pipeline rank: one run, or one for each of its virtual stages."""
        depth = self.pipeline_model_parallel_size
        if chunk := self.num_layers_per_virtual_pipeline_stage:
            runs = [range(start, start + chunk) for start in range(0, layers, chunk)]
            return [runs[rank::depth] for rank in range(depth)]
        given = {0: self.decoder_first_pipeline_num_layers}
        given[depth - 1] = self.decoder_last_pipeline_num_layers
        counts = {rank: count for rank, count in given.items() if count}
        # The ends also have the embedding and the output layer, so they are the last to get more.
        free = [
            rank for rank in dict.fromkeys([*range(1, depth - 1), *given]) if rank not in counts
        ]
        shares = SampleMixin.split_evenly(range(layers - sum(counts.values())), len(free) or 1)
        counts |= dict(zip(free, map(len, shares), strict=False))
        bounds = [0, *accumulate(counts[rank] for rank in range(depth))]
        return [[range(start, stop)] for start, stop in pairwise(bounds)]


@dataclass(frozen=True)
class OptimizerSettings:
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


@dataclass(frozen=True)
class BatchConfig:
    """Length and batch"""

    train_iters: int | None = setting(None, positive_int, "steps", aliases=("--num-rollout",))
    num_epoch: float | None = setting(None, positive, "passes over the prompts")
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
        None, positive_int, "prompts in such a round; default: a step's"
    )
    global_batch_size: int | None = setting(
        None, positive_int, "samples in an update; default: the whole step"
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
    def updates_per_step(self) -> int:
        size = self.global_batch_size or self.samples_per_step
        return -(-self.samples_per_step // size) * self.grpo_iterations


@dataclass(frozen=True)
class DataConfig:
    """Data"""

    prompt_data: tuple[str, ...] = setting(
        (),
        text,
        "files, folders, globs, hf:NAME[:CONFIG][@SPLIT], or builtin:arithmetic",
        metavar="PATH",
        many=True,
    )
    input_key: str | None = setting(None, text, "the prompt's column; default: detected")
    label_key: str | None = setting(None, text, "the label's column; default: detected")
    prompt_template: str | None = setting(
        None, text, "builds the prompt from columns: 'Reach {target} with {nums}'", metavar="TEXT"
    )
    continue_final_message: bool = switch(
        False, "a prompt's final assistant turn starts the response, and is not dropped"
    )
    chat_template: str | None = setting(
        None, path, "a Jinja template in place of the model's; exports get it too", metavar="FILE"
    )
    apply_chat_template: bool = switch(True, "render prompts with the model's template")
    apply_chat_template_kwargs: Mapping[str, Any] | None = setting(
        None, json_object, "passed to the template", metavar="JSON"
    )
    system_prompt: str | None = setting(None, str, "for prompts that have none", metavar="TEXT")
    rollout_shuffle: bool = switch(True, "shuffle the prompts anew in each epoch")
    rollout_max_prompt_len: int | None = setting(
        None, positive_int, "longer prompts are counted and left out"
    )

    @property
    def keys(self) -> tuple[str | None, str | None]:
        return self.input_key, self.label_key


@dataclass(frozen=True)
class SamplingConfig:
    """Sampling"""

    rollout_max_response_len: int = setting(512, positive_int, "tokens")
    rl_default_temperature: float = setting(
        1.0, non_negative, "0 is greedy", aliases=("--rollout-temperature",)
    )
    rl_default_top_p: float = setting(0.0, fraction, "0 is off", aliases=("--rollout-top-p",))
    rl_default_top_k: int = setting(-1, top_k_count, "-1 is off", aliases=("--rollout-top-k",))
    rollout_stop: tuple[str, ...] = setting(
        (), text, "strings that end a response, and stay in it", metavar="TEXT", many=True
    )
    inference_dynamic_batching_buffer_size_gb: float | None = setting(
        None, positive, "the most KV cache a rank takes; default: 2, or most of a GPU's free memory"
    )
    inference_dynamic_batching_max_requests: int = setting(
        256, positive_int, "the most sequences that a replica decodes at once"
    )
    decode_graphs: bool = switch(True, "record decode steps and replay them: CUDA graphs on a GPU")


@dataclass(frozen=True)
class RewardConfig:
    """Reward"""

    rm_type: str | None = choice(
        None, ["gsm8k", "math", "exact", "deepscaler", "remote_rm"], "a built-in reward"
    )
    rm_url: str | None = setting(None, url, "where remote_rm posts each sample", metavar="URL")
    custom_rm_path: tuple[str, ...] = setting(
        (), path, "FILE.py:NAME or package.module.name; repeatable", metavar="PATH", many=True
    )
    rm_weights: tuple[float, ...] = setting(
        (), weight, "one a reward, --rm-type's first", many=True
    )
    rm_dialect: str | None = choice(None, ["trl", "verl", "slime", "swift"], "default: detected")
    rm_kwargs: Mapping[str, Any] | None = setting(
        None, json_object, "for a factory, class or function; by name for several", metavar="JSON"
    )
    reward_key: str | None = setting(
        None, text, "where a function's dict has its reward; default: score, or reward"
    )
    rm_completions_as_messages: bool = switch(
        False, "give TRL's functions messages even where the row's prompt is text"
    )
    rollout_skip_special_tokens: bool | None = switch(
        None, "leave them out of the text that functions get; default: as their own trainer does"
    )
    rm_concurrency: int = setting(64, positive_int, "async calls in flight on a rank")
    rm_timeout: float = setting(60, wait, "seconds for one call of a function")
    rm_workers: int = setting(1, positive_int, "processes for each function, on each rank")


@dataclass(frozen=True)
class LossConfig:
    """Loss"""

    advantage_estimator: str = choice(
        "grpo",
        ["grpo", "dr_grpo", "rloo", "reinforce_plus_plus_baseline", "gspo", "cispo"],
        "gspo and cispo are grpo with that loss",
    )
    policy_loss: str | None = choice(None, ["ppo", "gspo", "cispo"], "default: ppo")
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
    grpo_kl_beta: float = setting(
        0.0, non_negative, "the weight of KL to the initial model", aliases=("--kl-loss-coef",)
    )
    grpo_entropy_term_weight: float = setting(
        0.0, non_negative, "the weight of an entropy bonus", aliases=("--entropy-coef",)
    )
    grpo_filter_groups_with_same_reward: bool = switch(False, "leave such groups out of the loss")
    rl_importance_sampling_truncation_coef: float | None = setting(
        None, positive, "weight tokens by trainer / generator probability, up to this"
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
    def has_regularisers(self) -> bool:
        """Whether any term has a gradient without a reward."""
        return bool(self.grpo_kl_beta or self.grpo_entropy_term_weight)


@dataclass(frozen=True)
class MixConfig:
    """MIX"""

    expert_data: str | None = setting(None, text, "also train on these answers", metavar="PATH")
    expert_data_ratio: float = setting(0.5, below_one, "the experts' share of a step's samples")
    expert_loss_weight: float = setting(0.1, fraction, "their share of the loss, at its peak")
    expert_loss_warmup_iters: int = setting(0, whole_number, "steps up to that peak")
    expert_loss_decay_iters: int | None = setting(None, positive_int, "steps down, by a cosine")
    min_expert_loss_weight: float = setting(0.0, fraction, "where that decay ends")
    expert_token_weighting: str = choice("none", ["none", "chord"], "chord: by p(1 - p)")


@dataclass(frozen=True)
class PlacementConfig:
    """Placement"""

    colocate: bool | None = switch(None, "every rank both generates and trains; the default")
    rollout_num_gpus: int | None = setting(None, positive_int, "the last N ranks only generate")
    rl_inference_tensor_model_parallel_size: int | None = setting(
        None, positive_int, "the generator's TP; default: the trainer's"
    )
    rl_inference_pipeline_model_parallel_size: int | None = setting(
        None, positive_int, "the generator's PP; default: the trainer's"
    )
    rl_inference_expert_model_parallel_size: int | None = setting(
        None, positive_int, "the generator's EP; default: the trainer's"
    )
    update_weights_interval: int = setting(1, positive_int, "steps between weight syncs")
    rl_generation_lag: int = setting(
        0, zero_or_one, "1: generate the next batch while this one trains"
    )
    check_weight_update_equal: bool = switch(False, "verify every sync, tensor by tensor")
    weight_sync_bucket_mb: float | None = setting(
        None, positive, "the most that a rank sends at once; default: 256, or 8 on a CPU"
    )
    rl_offload_optimizer_during_inference: bool = switch(
        False, "move the optimizer's state to the host while generating"
    )

    @property
    def is_off_policy(self) -> bool:
        """Whether the generator's weights may be older than the trainer's."""
        return self.update_weights_interval > 1 or self.rl_generation_lag > 0


@dataclass(frozen=True)
class EvalConfig:
    """Evaluation"""

    eval_prompt_data: tuple[tuple[str, str], ...] = setting(
        (), text, "a held-out set; repeatable", metavar=("NAME", "PATH"), many=True
    )
    eval_interval: int | None = setting(None, positive_int, "steps; the last is always evaluated")
    n_samples_per_eval_prompt: int = setting(1, positive_int, "the n of mean@n")
    eval_temperature: float | None = setting(None, non_negative, "default: training's")
    eval_top_p: float | None = setting(None, fraction, "default: training's")
    eval_top_k: int | None = setting(None, top_k_count, "default: training's")
    eval_max_response_len: int | None = setting(None, positive_int, "default: training's")
    skip_eval_before_train: bool = switch(False, "no evaluation at step 0")


@dataclass(frozen=True)
class SavingConfig:
    """Saving"""

    save: str | None = setting(None, path, "checkpoints, settings and metrics", metavar="DIR")
    load: str | None = setting(None, path, "where to resume from; default: --save", metavar="DIR")
    ckpt_step: int | None = setting(None, whole_number, "resume from this step, not the latest")
    no_load_optim: bool = switch(False, "resume with a new optimizer and schedule")
    save_interval: int | None = setting(None, positive_int, "steps; the last is always saved")
    async_save: bool = switch(False, "write checkpoints while the next step runs")
    max_checkpoints_to_keep: int | None = setting(None, positive_int, "default: all")
    exit_interval: int | None = setting(None, positive_int, "save and exit at multiples of this")
    exit_duration_in_mins: float | None = setting(None, positive, "save and exit after so long")
    exit_signal_handler: bool = switch(False, "on SIGTERM, finish the step, save and exit")
    audit_trail: bool = switch(False, "keep the initial state, and every step's state and rollouts")
    save_hf: str | None = setting(None, path, "the final weights, for transformers", metavar="DIR")
    tensorboard_dir: str | None = setting(None, path, "default: under --save", metavar="DIR")
    wandb_project: str | None = setting(None, text, "also log to Weights & Biases", metavar="NAME")
    wandb_exp_name: str | None = setting(None, text, "the run's name there", metavar="NAME")


@dataclass(frozen=True)
class ReplayConfig:
    """Replay"""

    save_debug_rollout_data: str | None = setting(
        None,
        path,
        "record every rollout, such as dir/{rollout_id}.parquet or .pt",
        metavar="TEMPLATE",
    )
    load_debug_rollout_data: str | None = setting(
        None, path, "train on recordings, and generate nothing", metavar="TEMPLATE"
    )
    debug_rollout_only: bool = switch(False, "generate and score, and train nothing")
    ci_inject_rollout_data_path: str | None = setting(
        None,
        path,
        "generate, check against these recordings, then train on them",
        metavar="TEMPLATE",
    )
    ci_inject_rollout_data_start_rollout_id: int = setting(0, whole_number, "the first to inject")
    ci_inject_rollout_data_min_match_ratio: float = setting(
        0.9, fraction, "the mean token match must be above this; 1 means identical"
    )
    ci_inject_rollout_data_max_logprob_diff: float | None = setting(
        None, non_negative, "the most that the recorded tokens' log-probs may differ, on average"
    )


@dataclass(frozen=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    layout: LayoutConfig = field(default_factory=LayoutConfig)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    batch: BatchConfig = field(default_factory=BatchConfig)
    data: DataConfig = field(default_factory=DataConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    mix: MixConfig = field(default_factory=MixConfig)
    placement: PlacementConfig = field(default_factory=PlacementConfig)
    evaluation: EvalConfig = field(default_factory=EvalConfig)
    saving: SavingConfig = field(default_factory=SavingConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    # The flags of the tables in megatron_flags.py that were given, by field name.
    megatron: Mapping[str, Any] = field(default_factory=dict)

    @property
    def generator_layout(self) -> LayoutConfig:
        placement, layout = self.placement, self.layout
        depth = placement.rl_inference_pipeline_model_parallel_size
        ends = layout if depth in (None, layout.pipeline_model_parallel_size) else LayoutConfig()
        return LayoutConfig(
            tensor_model_parallel_size=placement.rl_inference_tensor_model_parallel_size
            or layout.tensor_model_parallel_size,
            pipeline_model_parallel_size=depth or layout.pipeline_model_parallel_size,
            expert_model_parallel_size=placement.rl_inference_expert_model_parallel_size
            or layout.expert_model_parallel_size,
            decoder_first_pipeline_num_layers=ends.decoder_first_pipeline_num_layers,
            decoder_last_pipeline_num_layers=ends.decoder_last_pipeline_num_layers,
            distributed_timeout_minutes=layout.distributed_timeout_minutes,
        )

    @property
    def train_sampling(self) -> SamplingParams:
        return SamplingParams(
            max_new_tokens=self.sampling.rollout_max_response_len,
            temperature=self.sampling.rl_default_temperature,
            top_p=self.sampling.rl_default_top_p,
            top_k=self.sampling.rl_default_top_k,
            stop=self.sampling.rollout_stop,
            seed=self.model.seed,
        )

    @property
    def eval_sampling(self) -> SamplingParams:
        own = self.evaluation
        given: dict[str, Any] = {
            "max_new_tokens": own.eval_max_response_len,
            "temperature": own.eval_temperature,
            "top_p": own.eval_top_p,
            "top_k": own.eval_top_k,
        }
        return replace(self.train_sampling, **{k: v for k, v in given.items() if v is not None})
