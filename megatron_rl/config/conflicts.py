"""Settings that cannot go together, or that need another."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from megatron_rl.config import Config, Mode
from megatron_rl.config.episodes import ANY_WAY_IN
from megatron_rl.config.generation import CURRICULUM
from megatron_rl.config.implied import teacher_conflicts
from megatron_rl.config.model import EITHER_ADAPTER
from megatron_rl.config.peer_flags import ARCHITECTURE, IGNORED, PASS_THROUGH, offloaded_fraction
from megatron_rl.config.sections import in_any_task
from megatron_rl.config.settings import Requirement, flag_name, names_in
from megatron_rl.config.storage import NEED_CHECKPOINTS

# With the loss's own settings, these would have a supervised run train otherwise than it does.
_NEED_ROLLOUTS = (
    "grpo_iterations",
    "expert_data_ratio",
    "expert_loss_weight",
    "expert_loss_warmup_iters",
    "expert_loss_decay_iters",
    "min_expert_loss_weight",
    "expert_token_weighting",
    "rollout_num_gpus",
    "update_weights_interval",
    "rl_generation_lag",
    "partial_rollout",
    "debug_rollout_only",
    "ci_inject_rollout_data_path",
    *CURRICULUM,
)
_MEGATRON_ONLY = (
    "transformer_impl",
    "make_vocab_size_divisible_by",
    "use_rollout_routing_replay",
    "weight_sync_bucket_mb",
    "rl_offload_optimizer_during_inference",
)
_MEGATRON_OR_VLLM = (
    "inference_dynamic_batching_buffer_size_gb",
    "decode_graphs",
    "rollout_num_gpus",
    "rl_inference_tensor_model_parallel_size",
    "rl_inference_pipeline_model_parallel_size",
    "rl_inference_expert_model_parallel_size",
    "check_weight_update_equal",
)


def conflicts_in_tasks(config: Config) -> Iterator[str]:
    yield from in_any_task(config, _conflicts)
    for name in ("prompt_data", "eval_prompt_data") if config.tasks else ():
        # A task that took a hub's data set has it stored as its own, with the commit.
        files = [
            path for path in replace(config, tasks={}).paths(name) if not path.startswith("hf:")
        ]
        if set(files) - set(config.paths(name)):
            yield f"each task has its own {flag_name(name)}, so none would read {files[0]}"
    tasks: dict[str, str] = {}  # By the name of a held-out set.
    for task, own in config.by_task.items():
        for name, _ in own.evaluation.eval_prompt_data:
            if tasks.setdefault(name, task) != task:
                yield (
                    f"the tasks {tasks[name]} and {task} both have --eval-prompt-data {name}; give "
                    "each set a name of its own, under the task that grades it"
                )


def supervised_conflicts(config: Config) -> Iterator[str]:
    names = (*names_in(config.loss, config.critic), *_NEED_ROLLOUTS)
    names = names if config.spec.mode is Mode.SUPERVISED else ()
    if given := [flag_name(name) for name in names if config.is_set(name)]:
        yield (
            "--expert-data without --prompt-data is supervised fine-tuning, which trains on no "
            f"rollouts; add --prompt-data, or leave out {', '.join(given)}"
        )


def _pool_conflicts(config: Config) -> Iterator[str]:
    batch, behind = config.batch, config.placement.most_steps_behind
    steps, needed = batch.steps_in_pool, config.least_staleness
    if needed > batch.max_weight_staleness:
        start = f", and the generator is up to {behind} behind" if behind else ""
        yield (
            f"a pool of {batch.groups_at_once} groups takes {steps} steps to train on{start}, so "
            f"raise --max-weight-staleness from {batch.max_weight_staleness} to {needed} or more"
            + ", or lower --over-sampling-batch-size"
            * (behind <= batch.max_weight_staleness)
        )
    if batch.partial_rollout_clock == "wall" and config.episodes.lockstep_episodes:
        yield "--lockstep-episodes waits for slow tools, and --partial-rollout-clock wall must not"


def _loss_conflicts(config: Config) -> Iterator[str]:
    loss, sampling = config.loss, config.train_sampling
    if loss.has_critic and config.batch.grpo_group_size == 1:
        for name in ("grpo_filter_groups_with_same_reward", "dynamic_sampling_max_rounds"):
            if config.is_set(name):
                yield f"{flag_name(name)} would drop every group of one; raise --grpo-group-size"
    if loss.advantage_estimator == "gdpo" and config.reward.failure_reward is not None:
        yield (
            "--failure-reward is one number, and gdpo compares each reward function's; leave it "
            "out, and a failed sample is its group's worst in each"
        )
    if loss.use_score_centering and sampling.is_greedy:
        yield "--use-score-centering needs a distribution, and greedy sampling has none"
    if loss.use_score_centering and sampling.truncates and loss.rollout_sampling_replay is False:
        yield (
            "--use-score-centering takes its mean over what top-p and top-k kept, and cannot go "
            "with --no-rollout-sampling-replay"
        )


def _conflicts(config: Config) -> Iterator[str]:
    layout, megatron = config.layout, config.megatron
    for name, entry in IGNORED.items():
        if entry.only and megatron.get(name, entry.only[0]) not in entry.only:
            yield f"{flag_name(name)} can only be {' or '.join(map(str, entry.only))}: {entry.why}"
    if megatron.get("finetune") and config.saving.loads_another_run:
        yield "--finetune takes only the weights from --load; give that as --pretrained-checkpoint"
    lengths = {
        "--rollout-max-response-len": config.sampling.rollout_max_response_len,
        "--rollout-max-context-len": config.episodes.rollout_max_context_len or 0,
    }
    for flag, tokens in lengths.items():
        if tokens > (config.model.seq_length or tokens):
            yield f"{flag} {tokens} is above --seq-length {config.model.seq_length}"

    if config.model.train_backend == "hf":
        layout_flags = [name for name in names_in(layout) if name != "distributed_timeout_minutes"]
        layout_flags += () if config.backend.is_vllm else _MEGATRON_OR_VLLM
        for name in (*layout_flags, *_MEGATRON_ONLY, *PASS_THROUGH, *ARCHITECTURE):
            if config.is_set(name):
                yield f"{flag_name(name)} is for Megatron, and cannot go with --train-backend hf"

    if config.adapter.is_on:
        needing = [n for n in megatron if n in PASS_THROUGH and PASS_THROUGH[n].needs]
        flags = [flag_name(name) for name in needing if name != "use_precision_aware_optimizer"]
        flags += ["--recompute-modules layernorm"] * (
            "layernorm" in (layout.recompute_modules or ())
        )
        if config.model.transformer_impl == "transformer_engine":
            flags.append("--transformer-impl transformer_engine")
        for flag in flags:
            yield (
                f"{flag} cannot go with LoRA, which takes Megatron's own layers: Transformer "
                "Engine's fused norms hide an adapter's input"
            )
    if config.model.train_vision_tower and "overlap_grad_reduce" in megatron:
        yield (
            "--train-vision-tower cannot go with --overlap-grad-reduce, which needs every "
            "parameter to get a gradient in every micro-batch"
        )
    yield from teacher_conflicts(config)
    yield from _loss_conflicts(config)
    yield from _pool_conflicts(config) if config.batch.partial_rollout else ()

    offloads = config.placement.rl_offload_optimizer_during_inference
    if offloads and "optimizer_cpu_offload" in megatron:
        if offloaded_fraction(megatron) < 1:
            yield (
                "--rl-offload-optimizer-during-inference cannot go with an "
                "--optimizer-offload-fraction below 1: Megatron cannot move the rest of that "
                "optimizer"
            )
    elif offloads and "use_precision_aware_optimizer" in megatron:
        yield (
            "--rl-offload-optimizer-during-inference cannot go with "
            "--use-precision-aware-optimizer: the offload would cut that optimizer's views of the "
            "model, which would then never train"
        )
    is_too_large = (config.batch.global_batch_size or 0) > config.batch.samples_per_step
    if is_too_large and config.spec.mode in (Mode.RL, Mode.ROLLOUT_ONLY):
        yield (
            f"--global-batch-size {config.batch.global_batch_size} is above the "
            f"{config.batch.samples_per_step} samples of a step; lower it or leave it out"
        )

    if (config.loss.overlong_buffer_len or 0) > config.sampling.rollout_max_response_len:
        yield "--overlong-buffer-len is above --rollout-max-response-len"

    for name in ("apply_chat_template", "continue_final_message"):
        if config.episodes.is_on and config.is_set(name):
            flag = flag_name(f"no_{name}" if name == "apply_chat_template" else name)
            yield f"{flag} cannot go with {ANY_WAY_IN}: the chat template opens each turn"

    requirements = _requirements(config)
    for section in config.sections:
        yield from section.conflicts()
        requirements |= section.requirements()
    for name, (is_met, requirement) in requirements.items():
        if config.is_set(name) and not is_met:
            yield f"{flag_name(name)} needs {requirement}"


def replay_conflicts(config: Config) -> Iterator[str]:
    modes = ["load_debug_rollout_data", "debug_rollout_only", "ci_inject_rollout_data_path"]
    weights = ("save_hf", "save_lora", "save_interval", "load", *NEED_CHECKPOINTS)
    for first, second in [
        *combinations(modes, 2),
        *(("debug_rollout_only", name) for name in weights),
        *((mode, "rollout_num_gpus") for mode in modes[:2]),
    ]:
        if config.is_set(first) and config.is_set(second):
            yield f"{flag_name(first)} cannot go with {flag_name(second)}"
    if config.replay.ci_inject_rollout_data_path and config.batch.partial_rollout_clock == "wall":
        yield (
            "--ci-inject-rollout-data-path cannot go with --partial-rollout-clock wall, under "
            "which no run repeats; use --load-debug-rollout-data"
        )


def _requirements(config: Config) -> dict[str, Requirement]:
    """Returns what a setting needs of other sections, and what the passed-through flags need."""
    layout, megatron, saving = config.layout, config.megatron, config.saving
    distributed = (layout.use_distributed_optimizer, "--use-distributed-optimizer")
    overlap = ("overlap_grad_reduce" in megatron, "--overlap-grad-reduce")
    offload = ("optimizer_cpu_offload" in megatron, "--optimizer-cpu-offload")
    can_be_saved = (
        config.can_be_saved or not (saving.save or saving.load),
        "--optimizer-cpu-offload, or a run without --save and --load",
    )
    adam = (config.optimizer.optimizer == "adam", "--optimizer adam")
    return {
        **dict.fromkeys(
            config.critic.names(), (config.loss.has_critic, "--advantage-estimator ppo")
        ),
        "ref_load": (
            config.loss.grpo_kl_beta or config.critic.kl_coef,
            "--grpo-kl-beta above 0, or remove it; unlike in slime it never gives the first "
            "weights, which come from --hf-checkpoint or --pretrained-checkpoint",
        ),
        "save_lora": (config.adapter.is_on, EITHER_ADAPTER),
        "reset_data_position": (
            (saving.save or saving.load) and not config.batch.num_epoch,
            "--load or --save, and --train-iters in place of --num-epoch",
        ),
        "profile": (saving.save or saving.tensorboard_dir, "--save or --tensorboard-dir"),
        "offload_frozen_models": (
            config.spec.has_frozen_weights,
            "a teacher, or a KL reference that has weights of its own",
        ),
        "distribute_saved_activations": (
            layout.recompute_granularity == "full"
            and layout.tensor_model_parallel_size > 1
            and not layout.sequence_parallel,
            "full recompute and TP above 1, without --sequence-parallel",
        ),
        "use_distributed_optimizer": adam,
        "overlap_param_gather": overlap if distributed[0] else distributed,
        "ddp_bucket_size": overlap,
        "ddp_pad_buckets_for_high_nccl_busbw": distributed,
        "optimizer_cpu_offload": adam,
        "use_precision_aware_optimizer": can_be_saved if distributed[0] else distributed,
        "optimizer_offload_fraction": offload,
        "overlap_cpu_optimizer_d2h_h2d": offload,
    }
