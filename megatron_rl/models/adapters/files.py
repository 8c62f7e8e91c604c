"""Reads a PEFT adapter's folder, and refuses any setting that would not be honoured."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from megatron_rl.errors import InputError
from megatron_rl.models.adapters.adapter import CONFIG_FILE, WEIGHTS_FILE
from megatron_rl.models.source import ModelSource
from megatron_rl.util.text import excerpt

BASE_NAME = "base_model_name_or_path"
HONOURED = (
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "fan_in_fan_out",
)
TIES = "ensure_weight_tying"
# These describe the file, or act only beside a setting that is refused.
_IDLE = (
    "auto_mapping",
    BASE_NAME,
    "eva_config",
    "inference_mode",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
)
_ALLOWED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM", None],
    "bias": ["none"],
    # PiSSA, OLoRA, LoftQ and the like also change the base model.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}


def read_settings(folder: Path, base: str, note: Callable[[str], None]) -> dict[str, Any]:
    """`base` names the weights that the adapter is to go on."""
    try:
        settings = json.loads((folder / CONFIG_FILE).read_bytes())
    except FileNotFoundError:
        raise InputError(f"it has no {CONFIG_FILE}; name a folder that PEFT saved") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {CONFIG_FILE}: {excerpt(error)}") from None
    if not (isinstance(settings, dict) and {"r", "lora_alpha"} <= settings.keys()):
        raise InputError(f"{CONFIG_FILE} lacks r or lora_alpha, so it is not of a LoRA adapter")
    if dropout := settings.pop("lora_dropout", None):
        note(
            f"the adapter's lora_dropout of {excerpt(dropout)} is not applied: it would set the "
            "trainer against the generator"
        )
    if (own := settings.get(BASE_NAME)) and own != base:
        note(
            f"the adapter was trained on {excerpt(own)}, and is now put on {base}; it means the "
            "same only if those hold the same weights"
        )
    for name, value in settings.items():
        is_fine = value in _ALLOWED[name] if name in _ALLOWED else not value
        if not (is_fine or name in (*HONOURED, TIES, *_IDLE)):
            raise InputError(
                f"its {excerpt(name)} is {excerpt(json.dumps(value), 60)}, which is not supported; "
                "merge the adapter with PEFT, and pass the result as --hf-checkpoint"
            )
    return {name: settings[name] for name in (*HONOURED, TIES) if name in settings}


class ChatFormat(NamedTuple):
    template: str | None = None
    eos_ids: frozenset[int] = frozenset()
    eos_token: str | None = None
    added_tokens: Mapping[str, int] = {}


def read_base(folder: Path) -> tuple[Any, Any]:
    """Returns the base's name and revision. What is wrong with the folder is said elsewhere."""
    with suppress(OSError, ValueError, RecursionError, AttributeError):
        settings = json.loads((folder / CONFIG_FILE).read_bytes())
        return settings.get(BASE_NAME), settings.get("revision")
    return None, None


def read_chat_format(folder: Path, source: ModelSource) -> ChatFormat:
    """Returns those parts of the chat format that were saved in the folder."""
    template, ids, eos_token, added = None, set[Any](), None, {}
    try:
        if (folder / "tokenizer_config.json").exists():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            eos_token, added = tokenizer.eos_token, tokenizer.get_added_vocab()
            template = tokenizer.chat_template
            if isinstance(template, dict):  # Several, by name, as only a base may have them.
                base = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
                template = None if template == base.chat_template else template["default"]
            ids.add(tokenizer.eos_token_id)
        elif (file := folder / "chat_template.jinja").exists():
            template = file.read_text(encoding="utf-8")
        if (folder / "generation_config.json").exists():
            listed = GenerationConfig.from_pretrained(folder).eos_token_id
            ids.update(listed if isinstance(listed, list) else [listed])
        if ids := ids - {None}:
            source.check_tokens(list(ids), "its list of end tokens")
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise InputError(
            f"cannot read the chat template and end tokens in {folder}: {excerpt(error, 300)}"
        ) from None
    return ChatFormat(template, frozenset(ids), eos_token, added)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    if not (folder / WEIGHTS_FILE).exists():
        raise InputError(
            f"it has no {WEIGHTS_FILE}; weights are read from safetensors only, since loading a "
            "pickle can run code"
        )
    try:
        tensors = load_file(folder / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {WEIGHTS_FILE}: {excerpt(error)}") from None
    for name, tensor in tensors.items():
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise InputError(f"its tensor {excerpt(name)} does not hold finite numbers")
    return tensors
