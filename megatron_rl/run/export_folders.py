"""Refuses a folder for an export that would move something which the run reads or writes."""

from collections.abc import Mapping
from pathlib import Path

from megatron_rl.config import Config
from megatron_rl.errors import InputError
from megatron_rl.models.export import check_export_folder
from megatron_rl.run.frozen_models import FLAGS, FrozenPlan
from megatron_rl.util.files import fill_template


def check_export_folders(
    config: Config, steps: int, model: Path, frozen: Mapping[str, FrozenPlan]
) -> None:
    saving = config.saving
    exports = {flag: fill_template(t, steps - 1) for flag, t in saving.exports.items()}
    for own, export in exports.items():
        check_export_folder(export, own)
        others = {
            "--save": saving.save,
            "--tensorboard-dir": saving.tensorboard_dir,
            "--save-debug-rollout-data": config.replay.save_debug_rollout_data,
            "--hf-checkpoint": str(model),
            "--lora-adapter-path": config.adapter.lora_adapter_path,
            "--chat-template": config.data.chat_template,
            "--reward-model": config.reward.reward_model,
            **{FLAGS[column]: frozen[column].name for column in frozen},
            **{flag: str(folder) for flag, folder in exports.items() if flag != own},
        }
        for flag, other in others.items():
            if other and Path(other).resolve().is_relative_to(export.resolve()):
                raise InputError(f"{flag} is in {own} {export}; give the export its own folder")
