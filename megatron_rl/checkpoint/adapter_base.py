"""What a checkpoint of a LoRA run says of the base model, which it does not hold."""

from dataclasses import dataclass
from pathlib import Path

from megatron_rl.checkpoint.manifest import ADAPTER_FILES, INITIAL_WEIGHTS, Manifest
from megatron_rl.errors import InputError


@dataclass(frozen=True)
class AdapterBase:
    adapter: Path  # The checkpoint's PEFT folder.
    hf_checkpoint: str
    pretrained_checkpoint: str | None
    bf16: bool  # The fingerprint is of the weights in the run's precision.
    fingerprint: str

    @classmethod
    def of(cls, folder: Path, manifest: Manifest) -> "AdapterBase":
        settings = manifest.settings
        return cls(
            folder / ADAPTER_FILES,
            settings["hf-checkpoint"],
            settings.get("pretrained-checkpoint"),
            settings["bf16"],
            manifest.identity[INITIAL_WEIGHTS],
        )

    def check(self, fingerprint: str) -> None:
        if fingerprint != self.fingerprint:
            raise InputError(
                f"{self.adapter} was trained on other weights: the base's fingerprint was "
                f"{self.fingerprint}, and is now {fingerprint}. The run loaded them from "
                f"{self.pretrained_checkpoint or self.hf_checkpoint}"
            )
