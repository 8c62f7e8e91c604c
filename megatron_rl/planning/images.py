"""Checks that every model of a run can take its images, and that the flags for them apply."""

import json
from collections.abc import Mapping
from pathlib import Path

from megatron_rl.checkpoint.manifest import MODEL_FILES
from megatron_rl.config import Config
from megatron_rl.errors import InputError
from megatron_rl.models.source import ModelSource
from megatron_rl.planning.chat_format import starting_checkpoint

_NOT_IN_VLLM = "--rollout-backend vllm takes no images; use --rollout-backend native"


def with_warm_ups_processor(config: Config, source: ModelSource, notes: list[str]) -> Config:
    """Weights that were trained under --processor-kwargs go on under them."""
    if config.model.processor_kwargs or not source.vision or config.spec.runs_vllm:
        return config
    checkpoint, adapter = starting_checkpoint(config), config.adapter.lora_adapter_path
    folders = [Path(adapter)] if adapter else []
    for folder in folders + ([checkpoint / MODEL_FILES] if checkpoint else []):
        if changes := source.vision.changes_in(folder):
            notes.append(f"--processor-kwargs is {json.dumps(changes)}, as saved with {folder}")
            return config.changed(processor_kwargs=changes)
    return config


def with_image_settings(source: ModelSource, config: Config) -> ModelSource:
    kwargs, trains = config.model.processor_kwargs, config.model.train_vision_tower
    for flag, is_set in {"--processor-kwargs": kwargs, "--train-vision-tower": trains}.items():
        if is_set and not source.vision:
            raise InputError(f"{flag} is for images, and {source.name} takes only text here")
        if is_set and config.spec.runs_vllm:
            raise InputError(f"{flag} is for images, and {_NOT_IN_VLLM}")
    return source.with_images(kwargs, trains_tower=trains)


def image_refusal(config: Config, others: Mapping[str, ModelSource]) -> str | None:
    """Returns why the run takes no images, if that is not the policy. `others` are by flag."""
    if config.spec.runs_vllm:
        return _NOT_IN_VLLM
    if any(task.reward.reward_model for task in config.by_task.values()):
        return "--reward-model reads only text; score with a function, which gets the images"
    blind = (f"{flag} {own.name}" for flag, own in others.items() if not own.vision)
    return next((f"{model} takes only text here" for model in blind), None)


def check_flags_apply(config: Config, *, has_images: bool) -> None:
    """`has_images` is whether the data has any. Episodes and recordings may bring their own."""
    if has_images:
        return
    if any(task.data.image_keys for task in config.by_task.values()):
        raise InputError("--multimodal-keys names no column that has an image; correct it")
    if config.model.train_vision_tower and not may_meet_images(config):
        raise InputError("--train-vision-tower would train nothing, as no row has an image")


def may_meet_images(config: Config) -> bool:
    has_episodes = any(task.episodes.is_on for task in config.by_task.values())
    return has_episodes or bool(config.replay.load_debug_rollout_data)
