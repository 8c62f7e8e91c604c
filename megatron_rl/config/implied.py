"""Fills in the settings that follow from others."""

from collections.abc import Iterator
from typing import Any

from megatron_rl.config import ARITHMETIC, Config
from megatron_rl.config.generation import CURRICULUM
from megatron_rl.config.sections import in_any_task
from megatron_rl.config.settings import flag_name
from megatron_rl.errors import InputError
from megatron_rl.util.problems import Problems, refuse

_SHAPE_REWARDS = (
    "dynamic_sampling_max_rounds",
    "grpo_filter_groups_with_same_reward",
    "overlong_buffer_len",
    "custom_advantage_function_path",
    *CURRICULUM,
)
_DEFAULT_TRUNCATION = 2.0


def without_reward(config: Config) -> Config:
    """A run that has no reward learns from its teacher alone, if it has one."""
    if not config.loss.opd_teacher_load or config.loss.opd_teacher_only is not None:
        return config
    if config.replay.load_debug_rollout_data:
        raise InputError(
            "a replay cannot tell whether the recorded rewards were trained on beside the "
            "teacher; pass --opd-teacher-only or --no-opd-teacher-only"
        )
    config = config.changed(opd_teacher_only=True)
    refuse(in_any_task(config, teacher_conflicts))
    return config


def teacher_conflicts(config: Config) -> Iterator[str]:
    if config.loss.opd_teacher_only and config.loss.has_critic:
        yield "a critic learns from rewards, and this run learns from its teacher only"
    for name in _SHAPE_REWARDS if config.loss.opd_teacher_only else ():
        if config.is_set(name):
            yield f"{flag_name(name)} acts on rewards, and this run learns from its teacher only"


def with_implied(config: Config, problems: Problems) -> Config:
    tasks = config.by_task
    # A replay cannot see what an environment or an agent gave.
    may_score = any(own.episodes.passes_rows for own in tasks.values())
    is_known = config.replay.load_debug_rollout_data or not may_score
    if is_known and not any(own.reward.count for own in tasks.values()):
        with problems.caught():
            config = without_reward(config)
    config = config.changed_by_task({name: _implied_in_task(own) for name, own in tasks.items()})
    if config.adapter.is_on and config.model.train_backend == "megatron":
        config = config.changed(transformer_impl=config.model.transformer_impl or "local")
    if config.layout.recompute_activations and config.layout.recompute_granularity is None:
        config = config.changed(recompute_granularity="selective")
    can_offload = config.model.train_backend == "megatron" and config.optimizer.optimizer == "adam"
    if "optimizer_cpu_offload" in config.megatron and can_offload:
        config = config.changed(use_distributed_optimizer=True, use_precision_aware_optimizer=True)
    if config.backend.is_vllm and not config.placement.rl_inference_pipeline_model_parallel_size:
        config = config.changed(rl_inference_pipeline_model_parallel_size=1)
    if config.needs_correction and config.spec.trains:
        config = with_importance_correction(config)
    return config


def _implied_in_task(config: Config) -> dict[str, Any]:
    implied: dict[str, Any] = {}
    if config.episodes.is_on and not config.episodes.rollout_max_context_len:
        implied["rollout_max_context_len"] = config.model.seq_length
    sources = config.data.prompt_data or config.paths("eval_prompt_data")
    if not config.reward.count and set(sources) == {ARITHMETIC}:
        implied["rm_type"] = "gsm8k"
    return implied


def with_importance_correction(config: Config) -> Config:
    """For a run in which a token can come from another distribution than the trainer's."""
    if config.loss.is_corrected:
        return config
    return config.changed(rl_importance_sampling_truncation_coef=_DEFAULT_TRUNCATION)
