"""Checks across settings. They need no model and no torch, so they answer at once."""

import math
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from megatron_rl.config import ARITHMETIC, Config
from megatron_rl.config.megatron_flags import ARCHITECTURE, PASS_THROUGH, SETTLED
from megatron_rl.config.settings import flag_name
from megatron_rl.errors import InputError
from megatron_rl.rows.prompt_template import PromptTemplate

# The first sets the log-probs, and the second the divisor of one loss aggregation.
_USED_IN_REPLAY = ("rl_default_temperature", "rollout_max_response_len")
_USED_BY_EXPERTS = (
    "apply_chat_template",
    "apply_chat_template_kwargs",
    "chat_template",
    "prompt_template",
    "system_prompt",
    "rollout_shuffle",
)
_EVALUATION_LAYOUT = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "distributed_timeout_minutes",
)
_MEGATRON_ONLY = (
    "transformer_impl",
    "make_vocab_size_divisible_by",
    "inference_dynamic_batching_buffer_size_gb",
    "decode_graphs",
    "rollout_num_gpus",
    "rl_inference_tensor_model_parallel_size",
    "rl_inference_pipeline_model_parallel_size",
    "rl_inference_expert_model_parallel_size",
    "use_rollout_routing_replay",
    "check_weight_update_equal",
    "weight_sync_bucket_mb",
    "rl_offload_optimizer_during_inference",
)
_TRUNCATION_UNDER_LAG = 2.0
_NEED_CHECKPOINTS = (
    "async_save",
    "audit_trail",
    "max_checkpoints_to_keep",
    "exit_interval",
    "exit_duration_in_mins",
    "exit_signal_handler",
)


def checked(config: Config) -> tuple[Config, list[str]]:
    """The config with what follows from it filled in, and the notes that start-up prints."""
    config = _with_implied(config)
    for problem in (*_replay_conflicts(config), *_missing(config), *_conflicts(config)):
        raise InputError(problem)
    return config, list(_notes(config))


def checked_for_evaluation(config: Config) -> tuple[Config, list[str]]:
    """What only training uses is named in a note, and put back to its default."""
    kept = {"load", "ckpt_step", "save", "save_debug_rollout_data", *_EVALUATION_LAYOUT}
    sections = ("layout", "optimizer", "batch", "loss", "mix", "placement", "saving", "replay")
    unused = [n for n in _names(*(getattr(config, s) for s in sections)) if n not in kept]
    unused += ["prompt_data", "rollout_shuffle", "eval_interval", "skip_eval_before_train"]
    given = [flag_name(name) for name in (*unused, *PASS_THROUGH) if _is_set(config, name)]

    def without_unused(section: Any) -> Any:
        return replace(
            section, **{n: getattr(type(section), n) for n in _names(section) if n in unused}
        )

    own = {
        name: without_unused(value) for name, value in vars(config).items() if name != "megatron"
    }
    config = Config(
        **own, megatron={k: v for k, v in config.megatron.items() if k not in PASS_THROUGH}
    )
    config = _with_implied(replace(config, replay=replace(config.replay, debug_rollout_only=True)))
    if not (config.model.hf_checkpoint or config.saving.load or config.saving.save):
        raise InputError("name the model with --hf-checkpoint, or a checkpoint with --load")
    if not config.evaluation.eval_prompt_data:
        raise InputError("name the prompts with --eval-prompt-data NAME PATH")
    for problem in (*_reward_problems(config), *_template_problems(config), *_conflicts(config)):
        raise InputError(problem)
    return config, [f"only training uses {', '.join(given)}"] if given else []


def _with_implied(config: Config) -> Config:
    sources = config.data.prompt_data or [path for _, path in config.evaluation.eval_prompt_data]
    if not (config.reward.rm_type or config.reward.custom_rm_path) and set(sources) == {ARITHMETIC}:
        config = replace(config, reward=replace(config.reward, rm_type="gsm8k"))
    if config.layout.recompute_activations and config.layout.recompute_granularity is None:
        config = replace(config, layout=replace(config.layout, recompute_granularity="selective"))
    if (
        config.placement.rl_generation_lag
        and not config.loss.rl_importance_sampling_truncation_coef
    ):
        loss = replace(config.loss, rl_importance_sampling_truncation_coef=_TRUNCATION_UNDER_LAG)
        config = replace(config, loss=loss)
    return config


def _missing(config: Config) -> Iterator[str]:
    if not config.model.hf_checkpoint:
        yield "name the model with --hf-checkpoint"
    if config.replay.load_debug_rollout_data:
        if not config.batch.train_iters:
            yield "a replay has no epochs; set its number of recordings with --train-iters"
        return
    if not config.data.prompt_data:
        yield f"name the prompts with --prompt-data PATH, or try --prompt-data {ARITHMETIC}"
    if not (config.batch.train_iters or config.batch.num_epoch):
        yield "set the run's length with --train-iters or --num-epoch"
    yield from _reward_problems(config)


def _reward_problems(config: Config) -> Iterator[str]:
    reward = config.reward
    count = bool(reward.rm_type) + len(reward.custom_rm_path)
    if not count:
        yield "choose the reward with --rm-type gsm8k, math or exact, or with --custom-rm-path"
    if reward.rm_type == "remote_rm" and not reward.rm_url:
        yield "--rm-type remote_rm needs --rm-url"
    if reward.rm_weights and len(reward.rm_weights) != count:
        yield f"--rm-weights has {len(reward.rm_weights)} values, for {count} rewards"


def _conflicts(config: Config) -> Iterator[str]:
    layout, optimizer, megatron = config.layout, config.optimizer, config.megatron
    for name, entry in SETTLED.items():
        if entry.only is not None and megatron.get(name, entry.only) != entry.only:
            only = "on" if entry.only is True else entry.only
            yield f"{flag_name(name)} can only be {only}: {entry.why}"

    if config.model.train_backend == "hf":
        layout_flags = [name for name in _names(layout) if name != "distributed_timeout_minutes"]
        for name in (*layout_flags, *_MEGATRON_ONLY, *PASS_THROUGH, *ARCHITECTURE):
            if _is_set(config, name):
                yield f"{flag_name(name)} is for Megatron, and cannot go with --train-backend hf"

    if config.data.prompt_template:
        PromptTemplate(config.data.prompt_template)
        if config.data.input_key:
            yield "give --input-key or --prompt-template, not both"
    offloads = config.placement.rl_offload_optimizer_during_inference
    if offloads and "use_precision_aware_optimizer" in megatron:
        yield (
            "--rl-offload-optimizer-during-inference cannot go with "
            "--use-precision-aware-optimizer: the offload would cut that optimizer's views of the "
            "model, which would then never train"
        )
    if config.placement.colocate is False and not config.placement.rollout_num_gpus:
        yield "--no-colocate needs --rollout-num-gpus"
    for name in ("min_lr", "lr_warmup_init"):
        if getattr(optimizer, name) > optimizer.lr:
            yield f"{flag_name(name)} {getattr(optimizer, name)} is above --lr {optimizer.lr}"
    if config.mix.min_expert_loss_weight > config.mix.expert_loss_weight:
        yield "--min-expert-loss-weight is above --expert-loss-weight"
    is_too_large = (config.batch.global_batch_size or 0) > config.batch.samples_per_step
    if is_too_large and not config.replay.load_debug_rollout_data:
        yield (
            f"--global-batch-size {config.batch.global_batch_size} is above the "
            f"{config.batch.samples_per_step} samples of a step; lower it or leave it out"
        )

    yield from _algorithm_conflicts(config)

    is_full = layout.recompute_granularity == "full"
    if is_full and not (layout.recompute_method and layout.recompute_num_layers):
        yield "--recompute-granularity full needs --recompute-method and --recompute-num-layers"
    if is_full and layout.recompute_activations:
        yield "--recompute-activations means selective, but --recompute-granularity is full"

    for name, (is_met, requirement) in _requirements(config).items():
        if _is_set(config, name) and not is_met:
            yield f"{flag_name(name)} needs {requirement}"

    names = [name for name, _ in config.evaluation.eval_prompt_data]
    for name in names:
        if names.count(name) > 1 or not re.fullmatch(r"[\w.-]+", name):
            yield (
                f"--eval-prompt-data takes NAME PATH, and the name {name!r} must be unique "
                "and made of letters, digits, dots and dashes"
            )


def _algorithm_conflicts(config: Config) -> Iterator[str]:
    loss, batch = config.loss, config.batch
    implied = replace(loss, policy_loss=None).loss_name
    if implied != "ppo" and (loss.loss_name != implied or loss.custom_loss_function_path):
        yield f"--advantage-estimator {implied} picks that loss; use grpo with another one"
    if loss.custom_loss_function_path and loss.policy_loss:
        yield "give --policy-loss or --custom-loss-function-path, not both"
    if loss.custom_advantage_function_path and _is_set(config, "advantage_estimator"):
        yield "give --advantage-estimator or --custom-advantage-function-path, not both"
    if (loss.overlong_buffer_len or 0) > config.sampling.rollout_max_response_len:
        yield "--overlong-buffer-len is above --rollout-max-response-len"
    if loss.tis_clip_low > (loss.rl_importance_sampling_truncation_coef or 1):
        yield "--tis-clip-low is above --rl-importance-sampling-truncation-coef"
    if (batch.over_sampling_batch_size or math.inf) < batch.grpo_prompts_per_step:
        yield "--over-sampling-batch-size is below --grpo-prompts-per-step"


def _replay_conflicts(config: Config) -> Iterator[str]:
    modes = ["load_debug_rollout_data", "debug_rollout_only", "ci_inject_rollout_data_path"]
    weights = ("save_hf", "save_interval", "load", *_NEED_CHECKPOINTS)
    for first, second in [
        *combinations(modes, 2),
        *(("debug_rollout_only", name) for name in weights),
        *((mode, "rollout_num_gpus") for mode in modes[:2]),
    ]:
        if _is_set(config, first) and _is_set(config, second):
            yield f"{flag_name(first)} cannot go with {flag_name(second)}"

    yield from _template_problems(config)


def _template_problems(config: Config) -> Iterator[str]:
    replay = config.replay
    written = replay.save_debug_rollout_data
    for name in (
        "save_debug_rollout_data",
        "load_debug_rollout_data",
        "ci_inject_rollout_data_path",
    ):
        template = getattr(replay, name)
        if template and not ("{rollout_id}" in template and template.endswith((".parquet", ".pt"))):
            yield f"{flag_name(name)} needs {{rollout_id}}, and .parquet or .pt at its end"
    read = replay.load_debug_rollout_data or replay.ci_inject_rollout_data_path
    if read and written and Path(read).resolve() == Path(written).resolve():
        yield "--save-debug-rollout-data would overwrite the recordings that this run reads"


def _requirements(config: Config) -> dict[str, tuple[Any, str]]:
    """What a flag cannot work without."""
    layout, megatron = config.layout, config.megatron
    full = (layout.recompute_granularity == "full", "--recompute-granularity full")
    pipeline = (layout.pipeline_model_parallel_size > 1, "--pipeline-model-parallel-size above 1")
    plain_pipeline = (
        not layout.num_layers_per_virtual_pipeline_stage,
        "a pipeline that is not virtual",
    )
    template = (config.data.apply_chat_template, "the chat template, which is turned off")
    distributed = (layout.use_distributed_optimizer, "--use-distributed-optimizer")
    overlap = ("overlap_grad_reduce" in megatron, "--overlap-grad-reduce")
    offload = ("optimizer_cpu_offload" in megatron, "--optimizer-cpu-offload")
    injection = (config.replay.ci_inject_rollout_data_path, "--ci-inject-rollout-data-path")
    saving, mix, loss = config.saving, config.mix, config.loss
    is_remote = config.reward.rm_type == "remote_rm"
    checkpoints = (saving.save, "--save")
    resume = (saving.save or saving.load, "--load or --save")
    is_plain = not (saving.save or saving.load), "a run without --save and --load"
    return {
        **dict.fromkeys(_NEED_CHECKPOINTS, checkpoints),
        "save_interval": (saving.save or "{rollout_id}" in (saving.save_hf or ""), "--save"),
        "rl_generation_lag": (config.placement.rollout_num_gpus, "--rollout-num-gpus"),
        "rl_offload_optimizer_during_inference": (
            not config.placement.rollout_num_gpus,
            "--colocate",
        ),
        **dict.fromkeys(
            ["importance_sampling_level", "importance_sampling_mode", "tis_clip_low"],
            (
                loss.rl_importance_sampling_truncation_coef,
                "--rl-importance-sampling-truncation-coef",
            ),
        ),
        "eps_clip_c": (loss.loss_name != "cispo", "--policy-loss ppo or gspo"),
        "overlong_penalty_factor": (loss.overlong_buffer_len, "--overlong-buffer-len"),
        "over_sampling_batch_size": (
            config.batch.dynamic_sampling_max_rounds,
            "--dynamic-sampling-max-rounds",
        ),
        **dict.fromkeys(
            ["rm_dialect", "rm_kwargs", "rm_completions_as_messages"],
            (config.reward.custom_rm_path, "--custom-rm-path"),
        ),
        # slime's own functions read it from `args`.
        "rm_url": (is_remote or config.reward.custom_rm_path, "--rm-type remote_rm"),
        "wandb_exp_name": (saving.wandb_project, "--wandb-project"),
        "ckpt_step": resume,
        "no_load_optim": resume,
        **dict.fromkeys(_names(mix), (mix.expert_data, "--expert-data")),
        "min_expert_loss_weight": (mix.expert_loss_decay_iters, "--expert-loss-decay-iters"),
        "ci_inject_rollout_data_start_rollout_id": injection,
        "ci_inject_rollout_data_min_match_ratio": injection,
        "ci_inject_rollout_data_max_logprob_diff": injection,
        "num_layers_per_virtual_pipeline_stage": pipeline,
        "decoder_first_pipeline_num_layers": plain_pipeline if pipeline[0] else pipeline,
        "decoder_last_pipeline_num_layers": plain_pipeline if pipeline[0] else pipeline,
        "recompute_method": full,
        "recompute_num_layers": full,
        "distribute_saved_activations": (
            full[0] and layout.tensor_model_parallel_size > 1 and not layout.sequence_parallel,
            "full recompute and TP above 1, without --sequence-parallel",
        ),
        "recompute_modules": (
            layout.recompute_granularity == "selective",
            "--recompute-granularity selective",
        ),
        "use_distributed_optimizer": (config.optimizer.optimizer == "adam", "--optimizer adam"),
        "overlap_param_gather": overlap if distributed[0] else distributed,
        "ddp_bucket_size": overlap,
        "ddp_pad_buckets_for_high_nccl_busbw": distributed,
        # Its state is in Transformer Engine's own encoding, which checkpoints do not hold.
        "use_precision_aware_optimizer": is_plain if distributed[0] else distributed,
        "optimizer_cpu_offload": (
            "use_precision_aware_optimizer" in megatron,
            "--use-precision-aware-optimizer",
        ),
        "optimizer_offload_fraction": offload,
        "overlap_cpu_optimizer_d2h_h2d": offload,
        "system_prompt": template,
        "chat_template": template,
        "continue_final_message": template,
        "apply_chat_template_kwargs": template,
    }


def _notes(config: Config) -> Iterator[str]:
    optimizer, batch = config.optimizer, config.batch
    idle = {name: entry.why for name, entry in SETTLED.items()}
    if optimizer.optimizer == "sgd":
        idle |= dict.fromkeys(["adam_beta1", "adam_beta2", "adam_eps"], "the optimizer is SGD")
    else:
        idle["sgd_momentum"] = "the optimizer is AdamW"
    if optimizer.lr_decay_style == "constant":
        idle |= dict.fromkeys(["min_lr", "lr_decay_iters"], "--lr-decay-style is constant")
    if not optimizer.lr_warmup_iters:
        idle["lr_warmup_init"] = "there is no warm-up"
    if config.layout.tensor_model_parallel_size == 1:
        idle["sequence_parallel"] = "TP is 1"
    if not (config.reward.custom_rm_path or config.reward.rm_type == "remote_rm"):
        unused = ["rm_concurrency", "reward_key", "rollout_skip_special_tokens"]
        idle |= dict.fromkeys(unused, "the reward is a built-in grader")
        if config.reward.rm_type not in ("math", "deepscaler"):
            idle |= dict.fromkeys(["rm_timeout", "rm_workers"], "this reward needs no worker")
    if config.saving.audit_trail:
        idle["max_checkpoints_to_keep"] = "retention leaves an audit trail alone"
    if config.loss.custom_loss_function_path:
        clips = ["grpo_clamp_eps_lower", "grpo_clamp_eps_upper", "eps_clip_c"]
        idle |= dict.fromkeys(clips, "the loss is your own")
    if not config.evaluation.eval_prompt_data:
        idle |= dict.fromkeys(_names(config.evaluation), "there is no --eval-prompt-data")
    if config.replay.load_debug_rollout_data:
        unused = _names(config.data, config.sampling, config.reward, config.evaluation)
        unused += _names(config.placement)
        used = [*_USED_IN_REPLAY, *(_USED_BY_EXPERTS if config.mix.expert_data else ())]
        unused = [name for name in unused if name not in used]
        unused += ["grpo_prompts_per_step", "grpo_group_size"]
        unused += ["dynamic_sampling_max_rounds", "over_sampling_batch_size"]
        idle |= dict.fromkeys(unused, "a replay generates and scores nothing")
    if config.replay.debug_rollout_only:
        unused = [
            *_names(optimizer, config.loss, config.mix),
            "global_batch_size",
            "grpo_iterations",
            "update_weights_interval",
            "rl_offload_optimizer_during_inference",
        ]
        idle |= dict.fromkeys(unused, "--debug-rollout-only trains nothing")
    for why in dict.fromkeys(idle.values()):
        given = [flag_name(name) for name in idle if idle[name] == why and _is_set(config, name)]
        if given:
            yield f"{', '.join(given)} change{'s' if len(given) == 1 else ''} nothing: {why}"
    if config.replay.debug_rollout_only:
        return

    if batch.updates_per_step > 1:
        yield (
            f"a step has {batch.updates_per_step} optimizer updates; --train-iters and the "
            "learning-rate flags count steps, where Megatron-LM counts updates"
        )
    if config.placement.is_off_policy and not config.replay.load_debug_rollout_data:
        cap = config.loss.rl_importance_sampling_truncation_coef
        yield "samples may come from older weights than the trainer's; " + (
            f"importance weights correct for that, up to {cap:g}"
            if cap
            else "--rl-importance-sampling-truncation-coef would correct for that"
        )
    sampling = config.train_sampling
    if batch.grpo_group_size == 1 or sampling.temperature == 0 or sampling.top_k == 1:
        yield "the samples of a group cannot differ, so every advantage will be 0"
    if not (config.saving.save or config.saving.save_hf):
        yield "without --save or --save-hf, the trained weights are not kept"


def _names(*sections: Any) -> list[str]:
    return [item.name for section in sections for item in fields(section)]


def _is_set(config: Config, name: str) -> bool:
    """Whether a setting differs from its default."""
    for section in vars(config).values():
        if name in getattr(section, "__dataclass_fields__", ()):
            return getattr(section, name) != getattr(type(section), name)
    return name in config.megatron
