"""What a checkpoint of a LoRA run says of the base model, which it does not hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.checkpoint.manifest import ADAPTER_FILES, INITIAL_WEIGHTS, Manifest
from megatron_rl.errors import InputError
from megatron_rl.util.text import excerpt

_MODEL = ("the model's ", "the tokenizer", "the EOS ids")


@dataclass(frozen=True)
class AdapterBase:
    adapter: Path  # The checkpoint's PEFT folder.
    hf_checkpoint: str
    pretrained_checkpoint: str | None
    bf16: bool  # The fingerprint is of the weights in the run's precision.
    fingerprint: str
    model: Mapping[str, Any]  # Its config and tokenizer, as the run's identity has them.

    @classmethod
    def of(cls, folder: Path, manifest: Manifest) -> "AdapterBase":
        settings = manifest.settings
        return cls(
            folder / ADAPTER_FILES,
            settings["hf-checkpoint"],
            settings.get("pretrained-checkpoint"),
            settings["bf16"],
            manifest.identity[INITIAL_WEIGHTS],
            {name: value for name, value in manifest.identity.items() if name.startswith(_MODEL)},
        )

    def check_model(self, identity: Mapping[str, Any]) -> None:
        for name, then in self.model.items():
            if identity.get(name, then) != then:
                raise InputError(
                    f"{self.adapter} was trained on another model: {name} was {excerpt(then, 60)}, "
                    f"and is now {excerpt(identity[name], 60)}"
                )

    def check(self, fingerprint: str) -> None:
        if fingerprint != self.fingerprint:
            raise InputError(
                f"{self.adapter} was trained on other weights: the base's fingerprint was "
                f"{self.fingerprint}, and is now {fingerprint}. The run loaded them from "
                f"{self.pretrained_checkpoint or self.hf_checkpoint}"
            )
